"""The dpo extra, from `ladder prepare` to the export, compared with TRL's DPOTrainer."""

import json
import math

import pytest
from support.chats import create_chat_model, start_prepare
from support.extras import (
    ADD_TORCHAO,
    SCHEDULE,
    assert_lora_exports,
    assert_same_logits,
    load_adapter,
    run_with_resume,
    write_initial_adapter,
)
from support.families import FAMILIES
from support.harness import (
    SAMPLE,
    Layout,
    append_code,
    assert_same_run,
    get_error_message,
    include_if_all,
    only_if_all,
    replace_code,
    run_chapter,
    run_suggested_prepare,
)
from support.pairs import create_pairs, prepare_pairs, read_manifest, train_with_trl
from support.toys import load_exported_model, write_jsonl

ONE_RANK, TWO_RANKS = Layout("dpo", 1), Layout("dpo", 2)
SHARES = [0.5, 1, 1, 0.775, 0.325, 0.1]
ROW_COUNT = 6
# FlashAttention's documented rule, on a CPU: query i of a segment is at key i + keys - queries.
EMULATE_FLASH = """
def varlen_attn(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size, enable_gqa=True):
    assert cu_q.dtype == cu_k.dtype == torch.int32 and window_size[0] >= 0
    assert cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k and cu_k[-1] == len(k)
    rows, columns = torch.arange(len(q)), torch.arange(len(k))
    q_segments = torch.bucketize(rows, cu_q[1:], right=True)
    k_segments = torch.bucketize(columns, cu_k[1:], right=True)
    distances = (rows + (cu_k - cu_q)[1:][q_segments])[:, None] - columns
    mask = (distances <= window_size[0]) & (-distances <= window_size[1])
    mask &= q_segments[:, None] == k_segments
    q, k, v = (t.transpose(0, 1) for t in (q, k, v))
    output = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return output.transpose(0, 1)

attend_by_segment = None
"""


def use_flash_path(source):
    condition = "v.is_cuda and v.itemsize == 2 and torch.cuda.get_device_capability()[0] >= 8"
    return append_code(EMULATE_FLASH)(source.replace(condition, "True"))


def use_small_loss_chunks(source):
    return replace_code(("2 ** (31 if args.compile else 29) // job.text_config.vocab_size", "7"))(
        source
    )


@pytest.fixture(scope="module")
def create_task(tmp_path_factory):
    """A function that returns settings under which each step has all pairs, and those pairs."""
    tasks = {}

    def get_task(model, form="plain"):
        if (model, form) not in tasks:
            directory = tmp_path_factory.mktemp("pairs")
            pairs = create_pairs({"plain": 14, "chat": 7}[form.partition("-")[0]], form)
            eval_pairs = create_pairs(5, form, seed=1)
            paths = {"data": directory / "train", "eval_data": directory / "validation"}
            for path, records in zip(paths.values(), (pairs, eval_pairs), strict=True):
                prepare_pairs(path, model, records).wait_for_success()
            assert read_manifest(paths["data"])["rows"] == ROW_COUNT < len(pairs)
            settings = {"model": model, "seq_len": None, "global_batch_size": ROW_COUNT}
            settings |= paths | SCHEDULE | {"micro_batch_size": 1, "beta": 0.3}
            tasks[model, form] = settings, pairs, eval_pairs
        return tasks[model, form]

    return get_task


def assert_matches_trl(job, model, reference_model, settings, *pairs):
    options = {"beta": settings["beta"], "max_grad_norm": SCHEDULE["max_grad_norm"]}
    arguments = settings["model"], *pairs, SCHEDULE["lr"], SHARES
    expected = train_with_trl(model, reference_model, *arguments, **options)
    assert_same_run(job.metrics, expected)
    assert expected[-1]["loss"] < 0.69
    for line, expected_line in zip(job.metrics[1:], expected[1:], strict=True):  # Step 1 has ties.
        for key in (key for key in expected_line if "reward_" in key):
            assert line[key] == pytest.approx(expected_line[key], abs=1e-4), key


@pytest.mark.parametrize(
    ("family", "form", "layout", "edit"),
    [
        ("mistral", "plain", TWO_RANKS, use_small_loss_chunks),  # It has a sliding window.
        ("gemma3_text", "chat-implicit", Layout("dpo", 1, "--micro-batch-size 3"), use_flash_path),
        *include_if_all(
            ("llama", "chat", Layout("dpo", 3, "--recompute"), None),
            ("qwen3", "plain-implicit", Layout("dpo", 2, "--replicas 2"), None),
            ("gpt2", "plain", TWO_RANKS, None),
            ("cohere", "plain", ONE_RANK, None),  # It scales its logits.
            ("qwen2", "plain", Layout("dpo", 1, "--compile --micro-batch-size 2"), use_flash_path),
            ("qwen2", "plain", Layout("dpo", 2, "--compile"), None),
        ),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_dpo_matches_trl_through_a_resume(family, form, layout, edit, toy_model, create_task, out):
    changes = {} if family == "gpt2" else FAMILIES[family]  # GPT-2 keeps its dropout.
    directory = toy_model(family, num_hidden_layers=2, **changes)
    if form.startswith("chat"):
        directory = create_chat_model(directory, out.parent / "chat-model")
    settings, *pairs = create_task(directory, form)
    job = run_with_resume(layout, out, ONE_RANK, edit=edit, **settings)
    model, reference_model = (load_exported_model(directory) for _ in range(2))
    assert_matches_trl(job, model, reference_model, settings, *pairs)
    assert_same_logits(load_exported_model(out / "model"), model.eval())


@pytest.mark.parametrize("name", ["lora+dpo", *include_if_all("qlora+dpo")])
def test_adapters_match_trl_with_peft(name, toy_model, create_task, request, out):
    directory = base = toy_model("mistral", num_hidden_layers=2, **FAMILIES["mistral"])
    settings, *pairs = create_task(directory)
    prelude = ""
    if name == "qlora+dpo":
        base, prelude = request.getfixturevalue("round_to_nf4")(directory), ADD_TORCHAO
    job = run_with_resume(Layout(name, 2), out, lora_rank=2, prelude=prelude, **settings)
    adapter = write_initial_adapter(directory)
    model = load_adapter(load_exported_model(base), adapter, is_trainable=True)
    assert_matches_trl(job, model, None, settings, *pairs)
    assert_lora_exports(out, load_exported_model(base), model.eval())


@pytest.fixture(scope="module")
def task(toy_model, create_task):
    return create_task(toy_model("mistral", num_hidden_layers=2, **FAMILIES["mistral"]))


def test_resume_scores_new_sequences_with_the_initial_weights(task, tmp_path, out):
    """The first launch meets 3 of the 6 sequences. The second must score only the other 3."""
    settings = task[0] | {"global_batch_size": 1, "max_steps": 9}
    expected = run_chapter(ONE_RANK, tmp_path / "whole", **settings)
    job = run_with_resume(ONE_RANK, out, **settings)
    assert_same_run(job.metrics, expected.metrics, tolerance=0)
    eval_count = read_manifest(settings["eval_data"])["rows"]
    assert f"running the reference model on {3 + eval_count} sequences" in job.output


@only_if_all
def test_eval_only_prints_the_logged_metrics_with_an_idle_rank(task, out):
    settings = task[0] | {"micro_batch_size": 3}
    last_line = run_chapter(ONE_RANK, out, **settings).metrics[-1]
    output = run_chapter(TWO_RANKS, out, eval_only=True, **settings).output
    (printed,) = (json.loads(line) for line in output.splitlines() if line.startswith("{"))
    assert len(printed) == 5
    assert printed == pytest.approx({key: last_line[key] for key in printed}, abs=1e-4)


@only_if_all
@pytest.mark.parametrize(("name", "expected_lr"), [("dpo", 3e-5), ("lora+dpo", 3e-4)])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_defaults_learn_in_16_bits(name, expected_lr, precision, task, out):
    settings = task[0] | {"lr": None, "beta": None, "max_steps": 12, "precision": precision}
    metrics = run_chapter(Layout(name, 1), out, **settings).metrics
    assert max(line["lr"] for line in metrics) == pytest.approx(expected_lr)
    assert metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-3)
    assert metrics[-1]["reward_accuracy"] == 1


@pytest.mark.parametrize("layout", SAMPLE[:1] + include_if_all(*SAMPLE[1:]), ids=str)
def test_chapters_refuse_pairs_and_name_the_extra(layout, task, out):
    message = get_error_message(layout, out, **task[0] | {"beta": None})
    assert message.endswith("Run: ladder copy dpo my-dpo")


def test_dpo_refuses_ordinary_data(task, tmp_path, out):
    source = write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "a", "completion": "b"}])
    start_prepare(tmp_path / "chats", task[0]["model"], source).wait_for_success()
    message = get_error_message(ONE_RANK, out, model=task[0]["model"], data=tmp_path / "chats")
    assert message.endswith("of preference pairs. Train on it with chapter 04.")


@only_if_all
def test_printed_commands_prepare_raw_pairs_and_remove_validation_prompts(task, tmp_path, out):
    settings, pairs, eval_pairs = task
    leaked_pair = eval_pairs[0] | {"chosen": "another answer"}
    data = write_jsonl(tmp_path / "pairs.jsonl", [*pairs, leaked_pair])
    settings = settings | {"seq_len": 64, "global_batch_size": 2}
    for expected in ("is not a prepared directory", "1 validation records are also training"):
        message = get_error_message(ONE_RANK, out, **settings | {"data": data})
        assert expected in message
        data = run_suggested_prepare(message, tmp_path)
    assert read_manifest(data)["tokens"] == read_manifest(settings["data"])["tokens"]
    run_chapter(ONE_RANK, out, **settings | {"data": data})


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        ("gemma2", "", "the attention of gemma2 cannot share a prompt"),
        *include_if_all(("llama", "--from-scratch", "DPO tunes a trained --model")),
    ],
)
def test_dpo_rejects_unsuitable_models(family, flags, expected, toy_model, task, out):
    settings = task[0] | {"model": toy_model(family, **FAMILIES[family])}
    assert expected in get_error_message(Layout("dpo", 1, flags), out, **settings)
