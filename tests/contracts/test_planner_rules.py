"""The planner executes no script, so it has its own copy of their rules. These keep them equal."""

import importlib.util
import itertools
import re
import shlex
import sys
from dataclasses import fields
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from support.harness import ROOT, Job, import_chapter, start_ladder
from support.planner import get_plan, get_script_arguments
from transformers import AutoConfig

from llm_ladder.chapters import CHAPTER_NAMES
from llm_ladder.copying import collect_contents
from llm_ladder.errors import UsageError
from llm_ladder.models.loading import create_meta_model
from llm_ladder.planning.flags import DEFAULTS, FLAG_OPTIONS, format_arguments, parse_flags
from llm_ladder.planning.hardware import GPUS, Cluster
from llm_ladder.planning.layouts import create_requested_workloads
from llm_ladder.planning.model_shape import LLAMA_LIKE_FAMILIES, measure_model
from llm_ladder.planning.pipeline import split_blocks
from llm_ladder.planning.request import Request
from llm_ladder.planning.rules import MOE_FAMILIES

load_chapter = cache(import_chapter)
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "vocab_size": 1000,
    "pad_token_id": None,
}


@pytest.fixture
def chapter():
    return load_chapter(CHAPTER_NAMES[-1])


def create_workload(shape, values, node_count=1, gpus_per_node=1):
    request = Request(shape, parse_flags(format_arguments(values)))
    cluster = Cluster(GPUS["h100"], node_count, gpus_per_node)
    return create_requested_workloads(request, cluster)[0]


@pytest.mark.parametrize("number", range(1, len(CHAPTER_NAMES) + 1))
def test_planner_declares_each_chapters_flags(number):
    settings = fields(load_chapter(CHAPTER_NAMES[number - 1]).Settings)
    chapter_flags = {each.name: each for each in settings if each.metadata}
    expected_names = {
        name for name, options in FLAG_OPTIONS.items() if options["chapter"] in range(number + 1)
    }
    assert set(chapter_flags) == expected_names
    for name, setting in chapter_flags.items():
        options = FLAG_OPTIONS[name]
        assert getattr(DEFAULTS, name) == setting.default or name == "out"
        for bound in ("minimum", "limit"):
            assert options.get(bound) == setting.metadata.get(bound), name
        choices = set(options.get("choices", ())) - {"fp8"}
        assert choices == set(setting.metadata.get("choices", ())), name


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_planner_accepts_exactly_the_layouts_that_chapter_07_does(family, chapter, monkeypatch):
    config = AutoConfig.for_model(family, **SIZES)
    model = create_meta_model(config)
    shape = measure_model(config)
    # These only choose defaults, and the flags below leave none to choose.
    monkeypatch.setattr(chapter, "count_flops_per_token", lambda *arguments: 1)
    monkeypatch.setattr(chapter, "estimate_max_tokens", lambda *arguments: 1)
    monkeypatch.setattr(chapter, "reduce_integer", lambda value, *arguments: value)
    monkeypatch.setattr(chapter, "get_blocks", lambda _: model.model.layers)

    def resolve_in_chapter(values, node_count, gpus_per_node):
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(gpus_per_node))
        size = node_count * gpus_per_node
        job = SimpleNamespace(
            flags=values,
            args=chapter.Settings(**values),
            world=SimpleNamespace(size=size, dp_size=max(size // values["pp"] // values["tp"], 1)),
            device=torch.device("cpu"),
            config=config,
            text_config=config,
            train_rows=range(1000),
            record={"settings": {}},
            rope_limit=values["seq_len"],
        )
        try:
            chapter.check_layout(job)
            job.args = chapter.resolve_defaults(job)
            return chapter.resolve_speed_defaults(model, job).micro_batch_size
        except chapter.UsageError:
            return None

    def resolve_in_planner(values, node_count, gpus_per_node):
        try:
            workload = create_workload(shape, values, node_count, gpus_per_node)
        except UsageError:
            return None
        return workload.settings.micro_batch_size

    choices = {
        "nodes": [(1, 6), (2, 4), (1, 8)],
        "seq_len": [6, 8],
        "global_batch_size": [6, 24],
        "micro_batch_size": [1, 4],
        "replicas": [1, 2, 3],
        "pp": [1, 2, 4],
        "schedule": ["1f1b", "interleaved", "zero-bubble", "gpipe"],
        "tp": [1, 2, 4, 8],
        "cpu_offload": [False, True],
        "compile": [False, True],
    }
    combinations = list(itertools.product(*choices.values()))
    valid_count = 0
    for combination in combinations[::7]:  # 7 divides no count above, so all pairs of values occur.
        values = dict(zip(choices, combination, strict=True))
        nodes = values.pop("nodes")
        expected_size = resolve_in_chapter(values, *nodes)
        assert resolve_in_planner(values, *nodes) == expected_size, (nodes, values)
        valid_count += expected_size is not None
    assert valid_count > 20
    assert LLAMA_LIKE_FAMILIES == chapter.PLAIN_FAMILIES


@pytest.mark.parametrize("vocab_size", [100, 1000, 4000])
def test_planner_splits_a_pipeline_as_the_chapters_do(vocab_size, chapter):
    config = AutoConfig.for_model("llama", **SIZES | {"num_hidden_layers": 13})
    config.vocab_size = vocab_size
    model = create_meta_model(config)
    shape = measure_model(config)
    head_cost = shape.head_parameters / shape.block_parameters
    for stage_count in range(2, 14):
        assert split_blocks(13, head_cost, stage_count) == chapter.split_blocks(model, stage_count)


@pytest.mark.parametrize(
    ("family", "tp", "is_compiled"),
    [("llama", 1, True), ("llama", 1, False), ("llama", 2, True), ("qwen3_moe", 1, True)],
)
def test_planner_counts_flops_and_loss_chunks_as_the_chapters_do(family, tp, is_compiled, chapter):
    config = AutoConfig.for_model(family, **SIZES | {"vocab_size": 150_000})
    model = create_meta_model(config)
    values = {"seq_len": 2048, "global_batch_size": 32, "micro_batch_size": 32}
    values |= {"tp": tp, "compile": is_compiled}
    workload = create_workload(measure_model(config), values, gpus_per_node=tp)
    args = chapter.Settings(**values)
    job = SimpleNamespace(args=args, config=config, text_config=config, template=model)
    expected_chunk_tokens = min(chapter.get_loss_chunk_size(args, job), 32 * 2048)
    assert workload.loss_chunk_tokens == expected_chunk_tokens
    # The planner also counts the norms' weights.
    expected_flops = chapter.count_flops_per_token(model, job)
    assert workload.flops_per_token == pytest.approx(expected_flops, rel=1e-3)


def test_planner_and_chapters_have_the_same_peak_flops(chapter, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for key, gpu in GPUS.items():
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda gpu=gpu: gpu.name)
        assert chapter.get_peak_flops() == gpu.tflops * 1e12, key


@pytest.mark.parametrize(
    "flags",
    [
        "--model llama-3.1-405b --nodes 8 --tokens 1e9",
        "--model llama-3.1-8b --nodes 2 --gpu l40s --lr 1e-5 --data a b --no-special-tokens",
        "--model tiny --gpus-per-node 1 --tp 1 --no-recompute --skip-steps 3 4 --out=-run",
        "--model tiny --gpus-per-node 1 --timeout 700 --max-steps 5",
        "--model tiny --nodes 2 --gpus-per-node 2 --global-batch-size 2",
    ],
)
def test_each_command_parses_in_its_chapter_to_the_planned_layout(flags, chapter, monkeypatch):
    best_plan = get_plan(*flags.split())
    for plan in (best_plan, *best_plan["alternatives"]):
        assert plan["command"].startswith("sbatch") == ("--nodes" in flags)
        monkeypatch.setattr("sys.argv", ["train_llm.py", *get_script_arguments(plan["command"])])
        values = load_chapter(plan["chapter"]).parse_flags()
        assert {"micro_batch_size", "compile"} <= values.keys()
        args = chapter.Settings(**values)
        assert {name: getattr(args, name) for name in plan["layout"]} == plan["layout"]
        assert args.max_steps == plan["steps"]
        assert args.model == "tiny" or args.model.startswith("meta-llama/Llama-3.1-")
        assert args.timeout > plan["step_s"] + plan["checkpoint_gb"] / 5


@pytest.mark.parametrize(
    "flags",
    [
        "--lora-rank 8 --lora-alpha 4",
        "--quantize",
        "--cp 4 --nodes 2",
        "--precision fp8",
        "--precision fp8 --tp 2",
        "--precision fp8 --lora-rank 8",
        "--cp 2 --lora-rank 8",
        "--model qwen3-30b-a3b --ep 4 --balance-weight 0.01",
    ],
)
def test_each_command_parses_in_the_copy_of_its_extra(flags, tmp_path, monkeypatch):
    plan = get_plan("--model", "llama-3.1-8b", *flags.split())
    contents = {str(path): content for path, content in collect_contents(plan["extra"]).items()}
    launchers = {text.split("/")[-1] for text in shlex.split(plan["command"]) if "/launch." in text}
    assert launchers <= contents.keys()
    script_path = tmp_path / "train_llm.py"
    script_path.write_bytes(contents["train_llm.py"])
    arguments = get_script_arguments(plan["command"])
    spec = importlib.util.spec_from_file_location("train_llm", script_path)
    script = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, script)
    spec.loader.exec_module(script)
    monkeypatch.setattr("sys.argv", ["train_llm.py", *arguments])
    values = script.parse_flags()
    planned_settings = parse_flags(arguments)
    assert all(values[name] == getattr(planned_settings, name) for name in planned_settings.given)
    if plan["extra"] == "moe":
        assert set(script.MOE_FAMILIES) == set(MOE_FAMILIES)


@pytest.mark.parametrize("source", ["text", "prepared"])
def test_planned_command_takes_the_priced_steps(source, toy_model, tmp_path, out):
    model = tmp_path / "my model"  # It has no weights, so the planner adds --from-scratch.
    model.mkdir()
    for path in toy_model().glob("*.json"):
        (model / path.name).write_bytes(path.read_bytes())
    data = tmp_path / "data.txt"
    data.write_text("".join(f"Line {index} is unlike the others.\n" for index in range(60)))
    if source == "prepared":
        arguments = "--model", model, "--from-scratch", "--seq-len", 24, "--out", tmp_path / "data"
        start_ladder("prepare", data, *arguments).wait_for_success()
        data = tmp_path / "data"
    flags = "--model", model, "--data", data, "--seq-len", 24, "--epochs", 1.5, "--out", out
    plan = get_plan("--gpus-per-node", 1, "--price", 2, *flags)
    assert plan["cost"] == pytest.approx(2 * plan["steps"] * plan["step_s"] / 3600)
    assert plan["command"].startswith("01-single-gpu/launch.sh")
    command = ["python3", ROOT / "01-single-gpu/train_llm.py"]
    command += get_script_arguments(plan["command"])
    job = Job(command, out, tmp_path, cold=False).wait_for_success()
    assert len(job.metrics) == plan["steps"] > 8
    (training_count,) = re.findall(r"(\d+) sequences, and", job.output)
    assert f"has {training_count} training sequences" in str(plan["assumptions"])
