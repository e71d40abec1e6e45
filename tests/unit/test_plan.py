"""`ladder plan`: its answers, and how they compare with the allocator and with published runs."""

import json
import random
import shlex

import peft
import pytest
from support.harness import ROOT, start_ladder
from support.planner import get_plan, get_plan_text, get_script_arguments
from transformers import AutoConfig

from llm_ladder.errors import UsageError
from llm_ladder.models.config import load_config
from llm_ladder.models.loading import create_meta_model
from llm_ladder.planning import data_size
from llm_ladder.planning.flags import parse_flags
from llm_ladder.planning.prediction import predict_gpu_seconds

CHAPTER_07 = ROOT / "07-llama-405b"
LLAMA_8B = "--model", "meta-llama/Llama-3.1-8B"
LLAMA_70B = "--model", "meta-llama/Llama-3.1-70B"
LLAMA_405B = "--model", "meta-llama/Llama-3.1-405B", "--nodes", 8
QWEN3_MOE = "--model", "Qwen/Qwen3-30B-A3B"


@pytest.fixture
def import_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


@pytest.fixture
def small_llama(tmp_path):
    sizes = {"num_hidden_layers": 12, "hidden_size": 1024, "intermediate_size": 3072}
    AutoConfig.for_model("llama", **sizes, max_position_embeddings=4096).save_pretrained(tmp_path)
    return "--model", tmp_path


def read_recipe(directory, name):
    return (ROOT / directory / f"recipes/{name}.flags").read_text().split()


# ---- Calibration


@pytest.mark.usefixtures("import_benchmarks")
def test_predicted_memory_is_within_a_tenth_of_the_recorded_peaks():
    from benchmarks.calibration.allocator import predict_case, read_recorded_peaks
    from benchmarks.calibration.cases import get_cases

    cases = get_cases()
    recorded_peaks = read_recorded_peaks()
    assert set(recorded_peaks) == set(cases)
    for name, (allocated_gb, reserved_gb) in recorded_peaks.items():
        estimate = predict_case(cases[name])
        assert estimate.peak_gb == pytest.approx(allocated_gb, rel=0.1), name
        assert estimate.reserved_gb >= 0.9 * reserved_gb, name
        assert estimate.fits, name


@pytest.mark.usefixtures("import_benchmarks")
def test_predicted_throughput_is_near_that_of_published_runs():
    from benchmarks.calibration.published import LAMBDA_RUN, PUBLISHED_RUNS, predict_throughput

    assert predict_throughput(LAMBDA_RUN) == pytest.approx(LAMBDA_RUN.throughput, rel=0.02)
    for run in PUBLISHED_RUNS:
        assert predict_throughput(run) == pytest.approx(run.throughput, rel=0.2), run


def test_gpu_seconds_exclude_the_hosts_launch_time(small_llama):
    def predict_both(seq_len):
        flags = f"--seq-len {seq_len} --global-batch-size 8 --micro-batch-size 8".split()
        flags += map(str, small_llama)
        return predict_gpu_seconds(flags, chapter=1), get_plan("--chapter", 1, *flags)["step_s"]

    gpu_seconds, step_seconds = predict_both(4096)
    assert gpu_seconds == pytest.approx(step_seconds)
    gpu_seconds, step_seconds = predict_both(16)
    assert gpu_seconds < step_seconds / 2


# ---- Recipes


@pytest.mark.parametrize(
    ("directory", "name", "node_count", "parameter_count"),
    [
        ("07-llama-405b", "8b", 1, 8_030_261_248),
        ("07-llama-405b", "70b", 4, 70_553_706_496),
        ("07-llama-405b", "405b", 8, 405_853_388_800),
        ("extras/fp8", "405b", 8, 405_853_388_800),
        ("extras/moe", "30b-a3b", 1, 30_532_122_624),
    ],
)
def test_recipe_fits_its_nodes(directory, name, node_count, parameter_count):
    flags = "--nodes", node_count, *read_recipe(directory, name)
    plan = get_plan(*flags)
    assert plan["fits"]
    assert (
        "--compile" in flags
    )  # A short trial would otherwise be uncompiled, and need more memory.
    assert plan["parameters"] == parameter_count
    assert plan["checkpoint_gb"] == pytest.approx(12 * parameter_count / 1e9)
    assert sum(plan["gpu_components_gb"].values()) == pytest.approx(plan["gpu_peak_gb"])
    if name == "8b":
        assert not get_plan("--host-gb", plan["host_gb_per_node"], *flags)["fits"]


@pytest.mark.parametrize(("name", "node_count"), [("8b", 1), ("70b", 4)])
def test_recipe_has_the_planners_best_layout(name, node_count):
    recipe_plan = get_plan("--nodes", node_count, *read_recipe("07-llama-405b", name))
    best_plan = get_plan("--nodes", node_count, "--model", f"llama-3.1-{name}")
    assert recipe_plan["layout"] == best_plan["layout"]


# ---- The run's length and cost


def test_tokens_set_the_steps_of_the_command_that_is_priced():
    plan = get_plan(*LLAMA_8B, "--tokens", "1e9", "--price", 2)
    for each in (plan, *plan["alternatives"]):
        settings = parse_flags(get_script_arguments(each["command"]))
        step_tokens = settings.global_batch_size * settings.seq_len
        assert 1e9 <= settings.max_steps * step_tokens == each["tokens"] < 1e9 + step_tokens
        assert each["hours"] == pytest.approx(settings.max_steps * each["step_s"] / 3600)
        assert each["cost"] == pytest.approx(2 * 8 * each["hours"])


def test_stop_at_step_shortens_the_priced_run():
    assert get_plan(*LLAMA_8B, "--max-steps", 1000, "--stop-at-step", 300)["steps"] == 300


def test_epochs_of_unknown_data_have_no_duration():
    flags = *LLAMA_8B, "--epochs", 2, "--data", "some/dataset", "--price", 2
    assert get_plan(*flags)["cost"] is None
    assert "duration is unknown" in get_plan_text(*flags)


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_large_files_are_estimated_from_samples(suffix, tmp_path, monkeypatch):
    generator = random.Random(0)
    for name, word in (("a", "short "), ("b", "é€ ")):  # JSON escapes make these differ in density.
        texts = [word * generator.randint(5, 50) for _ in range(2000)]
        lines = texts if suffix == ".txt" else [json.dumps({"text": text}) for text in texts]
        (tmp_path / f"{name}{suffix}").write_text("\n".join(lines))
    flags = "--model", "tiny", "--seq-len", 32, "--epochs", 3, "--data", tmp_path / f"*{suffix}"
    exact_plan = get_plan(*flags)
    monkeypatch.setattr(data_size, "MAX_EXACT_BYTES", 2**16)
    monkeypatch.setattr(data_size, "SAMPLE_BYTES", 2**12)
    sampled_plan = get_plan(*flags)
    assert sampled_plan["steps"] == pytest.approx(exact_plan["steps"], rel=0.05)
    assert "estimated" in str(sampled_plan["assumptions"])
    assert "estimated" not in str(exact_plan["assumptions"])


def test_only_a_run_that_recovers_the_compile_time_is_compiled(small_llama):
    def get_arguments(*flags):
        return get_script_arguments(get_plan(*small_llama, *flags)["command"])

    assert "--no-compile" in get_arguments("--max-steps", 10)
    assert "--compile" in get_arguments("--max-steps", 10, "--compile")
    assert "--compile" in get_arguments("--max-steps", 10_000)


# ---- The choice of a layout


def test_model_that_fits_one_gpu_is_not_sharded(small_llama):
    flags = *small_llama, "--gpu", "rtx4090", "--gpus-per-node"
    assert get_plan(*flags, 1)["chapter"] == "01-single-gpu"
    assert get_plan(*flags, 2)["chapter"] == "02-ddp"
    assert get_plan(*flags, 1, "--nodes", 2, "--network-gbps", 100)["chapter"] == "03-multi-node"


def test_given_layout_is_planned_with_fsdp_and_offered_with_ddp(small_llama):
    plan = get_plan(*small_llama, "--micro-batch-size", 2)
    (alternative,) = plan["alternatives"]
    assert (plan["chapter"], alternative["chapter"]) == ("04-fsdp", "02-ddp")
    assert alternative["layout"] == plan["layout"]
    assert alternative["gpu_peak_gb"] > plan["gpu_peak_gb"]


def test_free_memory_decides_between_layouts_within_five_percent():
    plan = get_plan(*LLAMA_8B, "--gpu", "a100")
    fastest = max(plan["alternatives"], key=lambda each: each["tokens_per_s_per_gpu"])
    assert 0.95 <= plan["tokens_per_s_per_gpu"] / fastest["tokens_per_s_per_gpu"] < 1
    assert plan["gpu_reserved_gb"] < fastest["gpu_reserved_gb"] - 8


@pytest.mark.parametrize(
    ("flags", "expected_kinds"),
    [
        (
            "--gpu rtx4090 --gpus-per-node 1 --seq-len 2048",
            ["More host memory", "More GPUs", "A larger GPU", "Training only adapters"],
        ),
        (
            "--gpu l40s --gpus-per-node 1 --seq-len 131072",
            ["More GPUs", "A larger GPU", "Shorter sequences"],
        ),
        ("--gpus-per-node 1 --micro-batch-size 1", ["Another layout in place of yours"]),
        ("--chapter 1", ["A later chapter", "A larger GPU"]),
    ],
)
def test_each_remedy_makes_the_run_fit(flags, expected_kinds):
    plan = get_plan(*LLAMA_8B, *flags.split())
    assert not plan["fits"]
    assert plan["command"] is None
    remedies = dict(line.split(": ") for line in plan["remedies"])
    assert list(remedies) == expected_kinds
    for change in remedies.values():
        assert get_plan(*LLAMA_8B, *flags.split(), *change.split())["fits"], change


def test_desktop_gets_no_command_that_exceeds_its_host_memory():
    text = get_plan_text(*LLAMA_8B, "--gpu", "rtx4090", "--gpus-per-node", 1)
    assert "does NOT fit" in text
    assert "of 64 GB" in text
    assert "launch.sh" not in text


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "qwen3_moe", "gemma3", "qwen3_5", "lfm2"])
def test_other_families_get_neither_pp_nor_tp(family, tmp_path):
    AutoConfig.for_model(family).save_pretrained(tmp_path)
    plan = get_plan("--model", tmp_path, "--nodes", 2)
    assert plan["fits"]
    # A config without weights trains from scratch, which needs load balancing if it has experts.
    assert plan["extra"] == ("moe" if family in ("mixtral", "qwen3_moe") else None)
    for each in (plan, *plan["alternatives"]):
        assert each["layout"]["tp"] == each["layout"]["pp"] == 1


# ---- Memory and offload


@pytest.mark.parametrize(("flag", "bytes_per_logit"), [("--compile", 4), ("--no-compile", 12)])
def test_loss_memory_stops_growing_at_the_chunk_size(flag, bytes_per_logit, tmp_path):
    sizes = {"num_hidden_layers": 1, "hidden_size": 256, "intermediate_size": 256}
    AutoConfig.for_model("llama", **sizes, vocab_size=2**17).save_pretrained(tmp_path)
    flags = "--model", tmp_path, "--chapter", 1, flag, "--global-batch-size", 64
    max_logits = 2**31 if flag == "--compile" else 2**29
    for size in (16, 64):
        loss_gb = get_plan(*flags, "--micro-batch-size", size)["gpu_components_gb"]["loss"]
        assert loss_gb == pytest.approx(bytes_per_logit * max_logits / 1e9, rel=0.02)


def test_only_periodic_saves_stage_a_host_copy():
    flags = "--nodes", 4, *read_recipe("07-llama-405b", "70b")
    periodic_plan = get_plan(*flags)
    for change in (("--save-every", 0), ("--max-steps", 200)):
        staged_gb = (
            periodic_plan["host_gb_per_node"] - get_plan(*flags, *change)["host_gb_per_node"]
        )
        assert staged_gb == pytest.approx(periodic_plan["checkpoint_gb"] / 4)


def test_offloaded_replicas_keep_their_gradients_on_the_gpu():
    flags = *LLAMA_70B, "--cpu-offload", "--recompute", "--seq-len", 512, "--micro-batch-size", 8
    single, replicated = (get_plan(*flags, "--nodes", n, "--replicas", n) for n in (1, 2))
    assert single["gpu_components_gb"]["sharded gradients"] == 0
    shard_gb = 4 * replicated["parameters"] / 8 / 1e9
    assert replicated["gpu_components_gb"]["sharded gradients"] == pytest.approx(shard_gb, rel=0.05)


def test_offloaded_update_hides_behind_the_next_forward_pass():
    def get_components(micro_batch_size, micro_batch_count):
        flags = "--tp", 2, "--recompute", "--cpu-offload", "--micro-batch-size", micro_batch_size
        batch_size = 32 * micro_batch_size * micro_batch_count
        plan = get_plan(*LLAMA_405B, *flags, "--global-batch-size", batch_size)
        return plan["step_components_s"]

    seconds_per_byte = 405_853_388_800 / 64 / 22e9
    # AdamW's 32 bytes a weight and the copy's 4 outlast a short forward pass.
    short = get_components(2, 1)
    forward_seconds = (short["compute"] + short["communication"]) / 4
    assert short["update"] + forward_seconds == pytest.approx(36 * seconds_per_byte, rel=0.02)
    # A long pass waits only for its first weights.
    long = get_components(4, 1)
    assert 0 < long["update"] < 0.05 * 32 * seconds_per_byte
    # With accumulation, nothing hides the last sum's 12 bytes and the norm's 4.
    extra_seconds = get_components(4, 2)["update"] - long["update"]
    assert extra_seconds == pytest.approx(16 * seconds_per_byte, rel=0.01)


# ---- Extras


@pytest.mark.parametrize(
    ("name", "flags", "expected_settings"),
    [
        ("lora", "--lora-rank 8 --lora-alpha 4", {"lora_rank": 8, "lora_alpha": 4}),
        ("qlora", "--quantize", {"lora_rank": 16, "quantize": False}),
        ("long-context", "--cp 4 --nodes 2", {"cp": 4}),
        ("fp8", "--precision fp8 --tp 2", {"precision": "fp8", "tp": 2}),
        ("fp8", "--precision fp8 --chapter 7", {"precision": "fp8"}),
        ("fp8-04", "--precision fp8", {"precision": "fp8"}),
        ("lora+fp8", "--precision fp8 --lora-rank 8", {"precision": "fp8", "lora_rank": 8}),
        ("lora+long-context", "--cp 2 --lora-rank 8", {"cp": 2, "lora_rank": 8}),
        ("moe", "--model qwen3-30b-a3b --ep 4 --recompute", {"ep": 4, "model": QWEN3_MOE[1]}),
    ],
)
def test_command_for_an_extra_copies_it_first(name, flags, expected_settings):
    plan = get_plan(*LLAMA_8B, *flags.split(), "--micro-batch-size", 1)
    copy_command, launch_command = plan["command"].split(" && ")
    assert plan["extra"] == name
    assert shlex.split(copy_command) == ["ladder", "copy", name, f"my-{name}"]
    assert f"my-{name}/launch.sh" in shlex.split(launch_command)
    settings = parse_flags(get_script_arguments(launch_command))
    expected_settings = expected_settings | plan["layout"]
    assert {key: getattr(settings, key) for key in expected_settings} == expected_settings


def test_lora_counts_pefts_parameters_and_fits_8b_on_a_desktop_gpu():
    flags = *LLAMA_8B, "--gpu", "rtx4090", "--gpus-per-node", 1, "--seq-len", 2048, "--recompute"
    plan = get_plan(*flags, "--micro-batch-size", 1, "--lora-rank", 16)
    model = create_meta_model(load_config(CHAPTER_07 / "configs/llama-3.1-8b.json"))
    config = peft.LoraConfig(r=16, target_modules="all-linear")
    trainable_count, _ = peft.get_peft_model(model, config).get_nb_trainable_parameters()
    assert plan["fits"]
    assert plan["trained_parameters"] == trainable_count
    assert plan["checkpoint_gb"] == pytest.approx(12 * trainable_count / 1e9)


@pytest.mark.parametrize(
    ("model", "gpu", "gpu_count"), [(LLAMA_8B, "rtx3060", 1), (LLAMA_70B, "l40s", 2)]
)
def test_qlora_fits_where_lora_does_not(model, gpu, gpu_count):
    flags = *model, "--gpu", gpu, "--gpus-per-node", gpu_count, "--seq-len", 2048, "--lora-rank", 16
    lora_plan = get_plan(*flags)
    assert not lora_plan["fits"]
    assert "Training only adapters: --lora-rank 16 --quantize" in lora_plan["remedies"]
    assert get_plan(*flags, "--quantize")["fits"]


def test_context_parallelism_fits_a_sequence_that_one_gpu_cannot():
    flags = *LLAMA_8B, "--seq-len", 131072, "--recompute", "--global-batch-size", 8, "--cp"
    unsplit_plan = get_plan(*flags, 1)
    split_plan = get_plan(*flags, 8)
    assert (unsplit_plan["fits"], split_plan["fits"]) == (False, True)
    assert unsplit_plan["traffic_gb_per_step"]["context"] == 0
    assert split_plan["traffic_gb_per_step"]["context"] > 0
    (remedy,) = (line for line in unsplit_plan["remedies"] if "--cp" in line)
    assert get_plan(*flags, remedy.split("--cp ")[1].split(",")[0])["fits"]


def test_fp8_recipe_is_faster_than_bf16_with_the_same_communication():
    flags = "--nodes", 8, *read_recipe("extras/fp8", "405b")
    fp8_plan = get_plan(*flags)
    bf16_plan = get_plan(*flags, "--precision", "bf16")
    assert fp8_plan["tokens_per_s_per_gpu"] >= 200 > bf16_plan["tokens_per_s_per_gpu"]
    assert fp8_plan["traffic_gb_per_step"] == bf16_plan["traffic_gb_per_step"]
    assert bf16_plan["extra"] is None


@pytest.mark.parametrize("ep", [1, 2, 8])
def test_expert_parallelism_sends_tokens_in_place_of_weights(ep):
    flags = *QWEN3_MOE, "--global-batch-size", 8, "--micro-batch-size", 1, "--no-recompute"
    plan = get_plan(*flags, "--ep", ep)
    expert_parameters = 48 * 128 * 3 * 2048 * 768
    dense_parameters = plan["parameters"] - expert_parameters
    # Two bf16 all-gathers and an fp32 reduce-scatter. An expert is sharded over 8 / ep ranks.
    fsdp_bytes = 8 * (dense_parameters * 7 / 8 + expert_parameters / ep * (1 - ep / 8))
    # Each block sends 8 copies of each token and gets them back, forward and backward.
    all_to_all_bytes = 48 * 4 * 4096 * 8 * 2048 * 2 * (1 - 1 / ep)
    assert plan["traffic_gb_per_step"]["fsdp"] == pytest.approx(fsdp_bytes / 1e9)
    assert plan["traffic_gb_per_step"]["experts"] == pytest.approx(all_to_all_bytes / 1e9)
    embedding_parameters = 151_936 * 2048
    active_parameters = dense_parameters - embedding_parameters + expert_parameters * 8 / 128
    assert plan["active_parameters"] == pytest.approx(active_parameters, rel=1e-5)
    state_gb = plan["gpu_components_gb"]["master weights and AdamW"]
    assert state_gb == pytest.approx(12 * plan["parameters"] / 8 / 1e9)


# ---- Invalid requests


def test_plan_rejects_a_bidirectional_model(tmp_path):
    AutoConfig.for_model("bert").save_pretrained(tmp_path)
    with pytest.raises(UsageError, match="later tokens"):
        get_plan("--model", tmp_path)


def test_plan_rejects_data_that_the_script_would(tmp_path):
    path = tmp_path / "data.jsonl"
    flags = "--model", "tiny", "--seq-len", 8, "--data", path
    for record, message in (
        ({"text": "Two sequences."}, "fewer than one batch of 8"),
        ({"messages": []}, "no text in the column 'text'"),
        ({"input_ids": [5] * 9}, "Use --seq-len 9"),
    ):
        path.write_text(json.dumps(record))
        with pytest.raises(UsageError, match=message):
            get_plan(*flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp 3", "[1, 2, 4, 8]"),
        ("--seq-len 999999", "131072"),
        ("--global-batch-size 7 --chapter 4", "does not divide among 8 ranks"),
        ("--global-batch-size 8000000000000", "count sequences, not tokens"),
        ("--micro-batch-size 3 --global-batch-size 64", "Use one of [1, 2, 4, 8]"),
        ("--nodes 16384 --gpus-per-node 128", "2,097,152 GPUs"),
        ("--chapter 2 --recompute", "chapter 02 has no --recompute"),
        ("--chapter 2 --nodes 2", "Use --chapter 3"),
        ("--tokens 1e9 --epochs 2", "--tokens and --epochs both"),
        ("--max-steps 9 --epochs 2", "--max-steps and --epochs both"),
        ("--lr nan", "--lr is nan"),
        ("--no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("--eval-only", "trains nothing"),
        ("--precision fp8 --gpu a100", "A100-SXM4-80GB does not support FP8"),
        ("--precision fp8 --cp 2", "no script combines the extras long-context and fp8"),
        ("--quantize --cp 2", "no script combines the extras qlora and long-context"),
        ("--lora-rank 16 --tp 2", "chapter 04, which has no --tp"),
        ("--lora-rank 16 --from-scratch", "LoRA adapts a trained model"),
        ("--lora-rank 0", "--lora-rank is 0"),
        ("--cp 3", "Use one of [1, 2, 4, 8]"),
        ("--cp 2 --chapter 7", "leave out --chapter"),
        ("--ep 2", "does not support llama"),
        ("--model qwen3-30b-a3b --ep 3", "the 128 experts. Use one of [1, 2, 4, 8]"),
        ("--model qwen3-30b-a3b --from-scratch --cpu-offload", "moe patches chapter 04"),
    ],
)
def test_plan_rejects_an_invalid_request_with_its_cause(flags, cause):
    with pytest.raises(UsageError) as error:
        get_plan(*LLAMA_8B, *flags.split())
    assert cause in str(error.value)


def test_command_line_reports_an_error_in_one_line():
    assert "no/such" in start_ladder("plan", "--model", "no/such").get_error_message()
    job = start_ladder("plan", *LLAMA_8B, "--nodes", 1_000_000)
    assert job.wait() == 2
    assert "is not from 1 to 16384" in job.output
