"""The moe extra, compared with a plain loop over transformers' own experts and balancing loss."""

from itertools import pairwise

import pytest
import torch
from support.extras import ROWS, SCHEDULE, create_settings, run_with_resume
from support.families import EXPERTS, FAMILIES
from support.harness import (
    ROOT,
    Job,
    Layout,
    assert_same_run,
    get_error_message,
    include_if_all,
    only_if_all,
    run_chapter,
)
from support.muon import PARTS, SHARES, PlainMuon
from support.toys import (
    build_adamw,
    compute_reference_loss,
    create_config,
    create_packed_rows,
    load_exported_model,
    read_stored_tensors,
    save_tokenizer,
    write_jsonl,
)
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

MAIN_FAMILIES = ["qwen3_moe", "mixtral", "glm4_moe", "deepseek_v3", "gpt_oss"]
CHANGES = FAMILIES | {
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
}
COSINE_SHARES = [0.5, 1, 1, 0.775, 0.325, 0.1]
# Strong enough for a wrong scale, or counted padding, to move the gradient norm beyond 1e-4.
BALANCE_WEIGHT = 0.5


def get_routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def compute_balancing_loss(router, logits, indices):
    """Return one sequence's loss: transformers' own, or equations 17 to 20 of DeepSeek-V3."""
    expert_count, top_k = logits.shape[1], indices.shape[1]
    if not hasattr(router, "e_score_correction_bias"):
        return load_balancing_loss_func((logits,), expert_count, top_k) / top_k
    loads = indices.flatten().bincount(minlength=expert_count) * expert_count / indices.numel()
    affinities = logits.sigmoid() / logits.sigmoid().sum(-1, keepdim=True)
    return loads @ affinities.mean(0)


def run_sequence(model, row):
    """Return the summed loss, the target count, and each router's logits and indices."""
    calls = {router: [] for router in get_routers(model)}
    hooks = [r.register_forward_hook(lambda r, _, out: calls[r].append(out)) for r in calls]
    starts = [index for index, position in enumerate(row.get("position_ids", [0])) if not position]
    loss, target_count = 0, 0
    for start, end in pairwise([*starts, None]):
        ids, labels = (torch.tensor(row[key][start:end]) for key in ("input_ids", "labels"))
        logits = model(input_ids=ids[None], use_cache=False).logits[0]
        loss += torch.nn.functional.cross_entropy(logits[:-1], labels[1:], reduction="sum")
        target_count += int((labels[1:] != -100).sum())
    for hook in hooks:
        hook.remove()
    routings = {r: [torch.cat([out[i] for out in calls[r]]) for i in (0, 2)] for r in calls}
    return loss, target_count, routings


def train_oracle(directory, rows, balance_weight, bias_rate, build=build_adamw, shares=None):
    """Full-batch training on one example and one expert at a time. Returns (metrics, model)."""
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = load_exported_model(directory, dtype=torch.float32, **options).train()
    optimizer, metrics, shares = build(model, SCHEDULE["lr"]), [], shares or COSINE_SHARES
    for name, weight in model.named_parameters():  # gpt-oss stacks its experts' biases.
        for group in optimizer.param_groups:
            if name.endswith("bias") and group["params"][0] is weight:
                group["weight_decay"] = 0
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda index: [*shares, 0][index])
    for step, share in enumerate(shares, 1):
        losses, target_counts, routings = zip(*(run_sequence(model, r) for r in rows), strict=True)
        loss = sum(losses) / sum(target_counts)
        balancing_loss = sum(
            count / sum(target_counts) * compute_balancing_loss(router, *routing[router])
            for count, routing in zip(target_counts, routings, strict=True)
            for router in routing
        )
        (loss + balance_weight * balancing_loss).backward()
        gradients = [p.grad.flatten() for k, p in model.named_parameters() if ".experts." in k]
        line = {"step": step, "loss": loss.item(), "lr": SCHEDULE["lr"] * share}
        line["expert_grad_norm"] = torch.cat(gradients).double().norm().item()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), SCHEDULE["max_grad_norm"])
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        max_shares = []
        for router in get_routers(model):
            indices = torch.cat([routing[router][1] for routing in routings])
            counts = indices.flatten().bincount(minlength=len(router.weight)).double()
            max_shares.append(counts.max().item() / len(indices))
            if bias_rate:
                router.e_score_correction_bias += bias_rate * (counts.mean() - counts).sign()
        metrics.append(line | {"grad_norm": norm.item(), "max_expert_share": max(max_shares)})
    return metrics, model.eval()


def assert_matches_oracle(job, expected_metrics, expected_model):
    assert_same_run(job.metrics, expected_metrics)
    for key in ("expert_grad_norm", "max_expert_share"):
        expected = [line[key] for line in expected_metrics]
        assert [line[key] for line in job.metrics] == pytest.approx(expected, rel=1e-4), key
    state = load_exported_model(job.out / "model").state_dict()
    torch.testing.assert_close(state, expected_model.state_dict(), atol=2e-4, rtol=0)


def select_rows(family):
    """The linear attention of Qwen3-Next cannot keep packed examples apart."""
    if family != "qwen3_next":
        return ROWS
    return [{key: row[key] for key in ("input_ids", "labels")} for row in ROWS]


def create_layout(rank_count, ep, flags="", name="moe"):
    return Layout(name, rank_count, f"--ep {ep} {flags}")


@pytest.mark.parametrize(
    ("family", "layout", "resume_layout"),
    [
        ("glm4_moe", create_layout(4, 2, "--recompute --micro-batch-size 1"), create_layout(1, 1)),
        ("gpt_oss", create_layout(1, 1, "--micro-batch-size 12"), create_layout(2, 2)),
        *include_if_all(
            *((family, create_layout(2, 2), create_layout(2, 1)) for family in MAIN_FAMILIES),
            *(
                (family, create_layout(1, 1), create_layout(2, 2, "--recompute"))
                for family in ("olmoe", "qwen2_moe", "qwen3_next")
            ),
            (
                "qwen3_moe",
                create_layout(4, 4, "--micro-batch-size 3"),
                create_layout(4, 2, "--replicas 2 --micro-batch-size 1"),
            ),
            ("mixtral", create_layout(3, 1), create_layout(4, 2, "--micro-batch-size 3")),
        ),
    ],
    ids=str,
)
def test_moe_matches_a_plain_loop_and_resumes_under_another_ep(
    family, layout, resume_layout, toy_model, out
):
    model, rows = toy_model(family, num_hidden_layers=2, **CHANGES[family]), select_rows(family)
    bias_rate = 0.02 if family in ("glm4_moe", "deepseek_v3") else 0
    settings = create_settings(model, rows, balance_weight=BALANCE_WEIGHT, bias_rate=bias_rate)
    job = run_with_resume(layout, out, resume_layout, **settings)
    assert_matches_oracle(job, *train_oracle(model, rows, BALANCE_WEIGHT, bias_rate))


@pytest.mark.parametrize(
    ("family", "expert_count", "layout"),
    [
        ("qwen3_moe", 2, create_layout(4, 2, "--micro-batch-size 3", "moe+muon")),
        *include_if_all(
            ("qwen3_moe", 4, create_layout(2, 2, name="moe+muon")),
            ("gpt_oss", 3, create_layout(2, 1, name="moe+muon")),
            ("gpt_oss", 2, create_layout(6, 2, name="moe+muon")),  # 3 ranks divide no axis.
        ),
    ],
    ids=str,
)
def test_muon_orthogonalizes_each_expert_however_they_are_sharded(
    family, expert_count, layout, toy_model, out
):
    """With fewer experts than ranks, FSDP cuts each expert's matrices."""
    count_key = "num_local_experts" if family == "gpt_oss" else "num_experts"
    model = toy_model(family, num_hidden_layers=2, **CHANGES[family] | {count_key: expert_count})
    settings = create_settings(model, balance_weight=BALANCE_WEIGHT)
    job = run_with_resume(layout, out, create_layout(1, 1, name="moe+muon"), **settings)

    def build_muon(model, lr):
        return PlainMuon(PARTS[family], model, lr)

    assert_matches_oracle(job, *train_oracle(model, ROWS, BALANCE_WEIGHT, 0, build_muon, SHARES))


def test_ranks_without_tokens_or_sequences_stay_in_step(toy_model, tmp_path, out):
    """Rank 1's experts get no token. In the evaluation of one sequence, it also sends none."""
    source = toy_model("glm4_moe", num_hidden_layers=2, **CHANGES["glm4_moe"])
    model = load_exported_model(source)
    get_routers(model)[0].e_score_correction_bias[:2] = 8.03
    model.save_pretrained(directory := tmp_path / "model")
    save_tokenizer(directory)
    eval_rows = create_packed_rows(1, seed=5)
    eval_data = write_jsonl(tmp_path / "validation.jsonl", eval_rows)
    job = run_chapter(create_layout(2, 2), out, **create_settings(directory, eval_data=eval_data))
    metrics, trained = train_oracle(directory, ROWS, 1e-4, 1e-3)  # DeepSeek-V3's own values
    metrics[-1]["eval_loss"] = compute_reference_loss(trained, eval_rows).item()
    assert metrics[0]["max_expert_share"] == 1
    assert_matches_oracle(job, metrics, trained)


@pytest.mark.parametrize("family", include_if_all("mixtral", "qwen3_moe", "gpt_oss"))
def test_unbalanced_run_exports_the_files_of_chapter_04(family, toy_model, tmp_path, out):
    settings = create_settings(toy_model(family, num_hidden_layers=2, **CHANGES[family]))
    expected = run_chapter(Layout("04-fsdp", 1), tmp_path / "chapter-04", **settings)
    job = run_chapter(create_layout(2, 2), out, balance_weight=0, **settings)
    assert_same_run(job.metrics, expected.metrics)
    for name in ("config.json", "model.safetensors.index.json"):
        assert (out / "model" / name).read_text() == (expected.out / "model" / name).read_text()
    tensors = (read_stored_tensors(path / "model") for path in (out, expected.out))
    torch.testing.assert_close(*tensors, atol=1e-4, rtol=0)


@only_if_all
def test_compiled_run_follows_the_configs_router_loss(toy_model, out):
    changes = {"router_aux_loss_coef": 0.008, "output_router_logits": True, "num_hidden_layers": 2}
    model = toy_model("qwen3_moe", **CHANGES["qwen3_moe"] | changes)
    settings = create_settings(model, no_compile=None, compile=True)
    job = run_chapter(create_layout(2, 2, "--recompute"), out, **settings)
    assert_matches_oracle(job, *train_oracle(model, ROWS, 0.008, 0))


def write_config(directory, family):
    """Write a model with 16 experts, of which a token takes 2: an even share is 0.125."""
    counts = {key: 16 for key in CHANGES[family] if key.endswith("_experts")}
    changes = CHANGES[family] | counts | {"hidden_size": 64, "num_hidden_layers": 2}
    create_config(family, dtype="bfloat16", **changes).save_pretrained(directory)
    return {"model": directory, "tokenizer": "tiny", "from_scratch": True}


@pytest.mark.parametrize("family", include_if_all("glm4_moe", *MAIN_FAMILIES[:2], "gpt_oss"))
def test_new_model_is_balanced_by_default(family, tmp_path, out):
    settings = write_config(tmp_path / "config", family)
    settings |= {"seq_len": 64, "global_batch_size": 8, "micro_batch_size": 8, "max_steps": 120}
    metrics = run_chapter(create_layout(1, 1), out, **settings).metrics
    assert max(line["max_expert_share"] for line in metrics[-20:]) < 0.5
    assert metrics[-1]["loss"] < 3


@pytest.mark.parametrize("family", include_if_all(*MAIN_FAMILIES))
def test_new_model_is_the_same_on_1_2_and_4_ranks(family, tmp_path):
    settings = write_config(tmp_path / "config", family) | {"micro_batch_size": 3}
    layouts = create_layout(1, 1), create_layout(2, 2), create_layout(4, 2)
    expected, *jobs = (run_chapter(x, tmp_path / str(x), **settings) for x in layouts)
    for job in jobs:
        assert_matches_oracle(job, expected.metrics, load_exported_model(expected.out / "model"))


@only_if_all
def test_new_routers_bias_is_exported_in_fp32(tmp_path, out):
    settings = write_config(tmp_path / "config", "glm4_moe") | {"precision": "bf16"}
    run_chapter(create_layout(1, 1), out, max_steps=1, **settings)
    tensors = read_stored_tensors(out / "model")
    assert tensors["model.layers.1.mlp.gate.weight"].dtype == torch.bfloat16
    bias = tensors["model.layers.1.mlp.gate.e_score_correction_bias"]
    assert bias.abs().max().item() == pytest.approx(0.01, rel=1e-6)


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        ("llama", "", "--model is a llama model. This needs the experts of deepseek_v3"),
        ("mixtral", "--ep 2", "replica's 1 ranks and the 4 experts. Use one of [1]."),
        ("mixtral", "--bias-rate 0.1", "--bias-rate needs routers with a bias"),
    ],
)
def test_moe_rejects_invalid_settings(family, flags, expected, toy_model, out):
    model = toy_model(family, num_hidden_layers=2, **CHANGES[family])
    assert expected in get_error_message(Layout("moe", 1, flags), out, model=model)


def test_by_hand_passes_its_check_and_matches_the_readme(tmp_path):
    script = ROOT / "extras/moe/by_hand.py"
    command = ["torchrun", "--standalone", "--nproc-per-node", 2, script]
    output = Job(command, tmp_path, tmp_path, cold=False).wait_for_success().output
    printed = script.with_name("README.md").read_text().split("```text\n")[1].split("```")[0]
    assert printed.splitlines()[-1].startswith("ok:") and output.endswith(printed)
