"""Train a `transformers` causal language model whose training state is too large for all GPUs.

    torchrun --standalone --nproc-per-node 8 train_llm.py --model MODEL --data input.txt

The same command again resumes the run. This file is standalone: copy it and edit it.
"""

import argparse
import atexit
import csv
import fcntl
import gc
import json
import logging
import math
import os
import re
import resource
import shutil
import signal
import socket
import sys
import threading
import time
import traceback
import warnings
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy, deepcopy
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from functools import lru_cache, partial
from io import StringIO
from itertools import accumulate, chain, groupby, islice, pairwise, takewhile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple, TextIO, TypeAlias

import datasets
import numpy as np
import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import transformers
from accelerate import init_empty_weights
from datasets.fingerprint import Hasher
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.checkpoint._state_dict_stager import StateDictStager
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.elastic.multiprocessing import errors
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor import parallel as styles
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, masking_utils
from transformers.integrations import sdpa_attention
from transformers.utils import cached_file

Args = argparse.Namespace
Record = dict[str, Any]
Row = dict[str, np.ndarray]  # tokens, and for tokenized data labels and perhaps positions
Config: TypeAlias = transformers.PreTrainedConfig
Model: TypeAlias = transformers.PreTrainedModel
Tokenizer: TypeAlias = transformers.PreTrainedTokenizerBase

log = logging.getLogger("train_llm")
signals: list[int] = []  # the requests to stop that this rank has had
CHECKPOINT_FORMAT = 1
PREPARED_FORMAT = 1  # of the folders that `ladder prepare` writes
SCRATCH = ".writing"  # where a checkpoint or the model grows until it is whole
OPTIONAL = {"_raise_exceptions_for_missing_entries": False}  # for a file that a model may lack
DISK_FIX = "Check the disk's free space, then run the same command again."
IGNORE = -100  # the label of a token that is not trained on
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
SCHEDULES = {"gpipe": pipelining.ScheduleGPipe, "1f1b": pipelining.Schedule1F1B,
             "interleaved": pipelining.ScheduleInterleaved1F1B,
             "zero-bubble": pipelining.ScheduleInterleavedZeroBubble}
# Families that are an embedding, blocks, a norm and a head, with nothing done in between.
PLAIN_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
FILE_TYPES = (".txt", ".jsonl", ".json", ".csv", ".tsv", ".parquet")
END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "<EOS>", "[EOS]", "[SEP]")
# Dense 16-bit TFLOP/s. The first name found in the device's name counts.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200 NVL": 835, "H200": 989,
               "A100": 312, "L40S": 362, "V100": 125, "Tesla T4": 65}
TINY = {"vocab_size": 384, "hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4,
        "num_attention_heads": 4, "tie_word_embeddings": True,
        "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 0}


@errors.record  # hands a crash, with its host and rank, to torchrun's summary
def main() -> None:
    args = parse_args()
    world, status = setup(args), 0
    with ExitStack() as cleanup:
        try:
            on_rank_0(world, lock_run_folder, args.out, cleanup)
            check_shared_folder(args.out, world)
            # Rank 0 downloads and tokenizes, then one rank a machine for caches that are not
            # shared. The others find it all done.
            job = on_rank_0(world, prepare, args, world)
            job = together(world, lambda: job or (world.local_rank == 0 and prepare(args, world)))
            job = together(world, lambda: job or prepare(args, world))
            check_same_job(job, world)
            status = train(job, world, cleanup)
        except Stop as reason:
            # All ranks are here. None may exit, and so end the job, before rank 0 has spoken.
            on_rank_0(world, partial(print, f"error: {reason}", file=sys.stderr))
            status = 1
        except Exception:  # torchrun blames the earliest crash, but dates them only to the second
            atexit.register(time.sleep, 1)
            raise
    dist.destroy_process_group()
    del world.hosts  # ends its threads: one that is still busy when Python exits aborts the process
    sys.exit(status)


class Stop(Exception):
    """A problem that the user can fix: shown as one message, without a traceback."""


@contextmanager
def explained(problem: str, fix: str) -> Iterator[None]:
    """Turn whatever a library raises about the user's input into a Stop."""
    try:
        yield
    except (Exception, dcp.CheckpointException) as error:
        cause: BaseException = error
        if isinstance(error, dcp.CheckpointException):  # this one and the next wrap the real error
            cause = next(iter(error.failures.values()))[0]
        if isinstance(error, datasets.exceptions.DatasetGenerationError):
            cause = error.__cause__ or error
        if isinstance(cause, Stop):
            raise cause from None
        detail = str(cause).strip().partition("\n")[0] or type(cause).__name__
        if "unexpected pos" in detail:  # all that torch.save says when the disk is full
            detail = "no space left on the device"
        raise Stop(f"{problem} ({detail}). {fix}") from error


# ---- Settings ----


def parse_args(flags: list[str] | None = None) -> Args:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0], allow_abbrev=False)
    add = parser.add_argument
    add("--model", default="tiny", help="Hub id or folder (default: a small built-in Llama)")
    add("--from-scratch", action="store_true", help="use the model's config, not its weights")
    add("--tokenizer", help="Hub id, folder or tokenizer.json (default: prepared data's, model's)")
    add("--data", help="file, folder or Hub dataset (default: Python's reference text)")
    add("--data-config", help="subset of a Hub dataset")
    add("--text-column", default="text", help="column to read (default: text)")
    add("--eval-data", help="held-out data (default: the last rows of --data)")
    add("--eval-fraction", type=float, help="share to hold out (default: 0.02, up to 512 rows)")
    add("--eval-every", type=int, default=100, help="steps; 0: at the end only (default: 100)")
    add("--out", type=Path, default=Path("runs", Path(__file__).resolve().parent.name),
        help="run folder (default: %(default)s)")
    add("--seq-len", type=int, help="tokens a row (default: 256, or tokenized data's longest)")
    add("--global-batch-size", type=int, default=16, help="rows a step (default: 16)")
    add("--micro-batch-size", type=int, help="rows a forward pass (default: up to 4096 tokens)")
    length = parser.add_mutually_exclusive_group().add_argument
    length("--max-steps", type=int, help="length of the schedule in steps")
    length("--epochs", type=float, default=1, help="or in passes over the data (default: 1)")
    add("--stop-at-step", type=int, help="save, export and stop there; the schedule is unchanged")
    add("--lr", type=float, help="peak learning rate (default: from the model's width)")
    add("--warmup-steps", type=int, help="default: a twentieth of the schedule, up to 2000")
    add("--weight-decay", type=float, default=0.1, help="on matrices only (default: 0.1)")
    add("--max-grad-norm", type=float, default=1.0, help="0: no clipping (default: 1)")
    add("--seed", type=int, default=0, help="for weights, shuffling and dropout (default: 0)")
    add("--precision", choices=DTYPES, help="default: the fastest that runs natively")
    add("--compile", action=argparse.BooleanOptionalAction, help="default: on with a GPU")
    add("--save-every", type=int, default=500, help="steps; 0: at the end only (default: 500)")
    add("--keep", type=int, default=2, help="checkpoints to keep (default: 2)")
    add("--log-with", choices=["tensorboard", "wandb"], help="also send the metrics there")
    add("--profile", action="store_true", help="write a profiler trace of three steps")
    add("--timeout", type=int, default=600, help="seconds until a stuck step fails (default: 600)")
    add("--replicas", type=int, default=1, help="copies of the sharded model (default: 1)")
    add("--recompute", action="store_true", help="keep only each block's input for backward")
    add("--pp", type=int, default=1, help="ranks in a pipeline (default: 1)")
    add("--schedule", choices=SCHEDULES, default="1f1b", help="of the pipeline (default: 1f1b)")
    add("--tp", type=int, default=1, help="ranks that split each matrix (default: 1)")
    add("--cpu-offload", action="store_true", help="keep weights and AdamW in host memory")
    return parser.parse_args(flags)


def check_args(args: Args) -> None:
    minimum = {"seq_len": 2, "eval_every": 0, "save_every": 0, "warmup_steps": 0, "seed": 0}
    for name, value in vars(args).items():
        least = minimum.get(name, 1 if type(value) is int else 0)
        if type(value) in (int, float) and not least <= value < math.inf:
            raise Stop(f"--{name.replace('_', '-')} is {value}. Use {least} or more.")
    if (args.eval_fraction or 0) >= 1:
        raise Stop(f"--eval-fraction is {args.eval_fraction}. Use a share below 1, such as 0.02.")
    if args.log_with:
        with explained(f"cannot log with {args.log_with}", f"Run: pip install {args.log_with}"):
            __import__(args.log_with)


def check_layout(args: Args, config: Config, world: "World") -> None:
    def require(flag: str, reason: str, fits: Callable[[int], bool]) -> None:
        if not fits(value := getattr(args, flag)):
            choices = list(filter(fits, range(1, world.size + 1)))
            raise Stop(f"--{flag} {value} {reason}. Use one of {choices}.")

    if args.cpu_offload and args.pp > 1:
        raise Stop("--pp keeps a stage's weights and gradients on the GPU all through a step, so "
                   "--cpu-offload cannot work with it. Use --tp, or leave one of them out.")
    machine = math.gcd(int(os.environ["LOCAL_WORLD_SIZE"]), world.size)
    require("tp", f"does not divide a machine's {machine} ranks", lambda n: machine % n == 0)
    rest = world.size // args.tp
    require("pp", f"does not divide the {rest} ranks that --tp leaves", lambda n: rest % n == 0)
    if args.pp > 1 or args.tp > 1:
        if config.model_type not in PLAIN_FAMILIES:
            raise Stop(f"the {config.model_type} family cannot be split exactly. Use FSDP alone, "
                       f"or one of {', '.join(PLAIN_FAMILIES)}.")
        layers, each = config.num_hidden_layers, count_stages(args) // args.pp
        require("pp", f"with {args.schedule} needs more than the model's {layers} layers",
                lambda n: rest % n == 0 and (n == 1 or n * each <= layers))
        heads = config.num_key_value_heads
        require("tp", f"does not divide the model's {heads} key-value heads",
                lambda n: machine % n == heads % n == 0)
        if args.seq_len % args.tp:
            raise Stop(f"--tp {args.tp} does not divide --seq-len {args.seq_len}. Use --seq-len "
                       f"{math.ceil(args.seq_len / args.tp) * args.tp}.")
    # A compiled backward pass would run twice, and may silently overwrite its activations.
    split_backward = args.pp > 1 and args.schedule == "zero-bubble"
    if split_backward and (args.compile or torch.__version__ < "2.13"):
        raise Stop("zero-bubble needs torch 2.13 or newer, and no compilation. Leave out "
                   "--compile, or use --schedule interleaved.")
    require("replicas", f"does not divide the {world.data_size} ranks that share the batch",
            lambda n: world.data_size % n == 0)


def micro_batch_size(args: Args, world: "World") -> int:
    rows, extra = divmod(args.global_batch_size, world.data_size)
    if extra:
        raise Stop(f"--global-batch-size {args.global_batch_size} does not divide among "
                   f"{world.data_size} ranks. Use a multiple, such as "
                   f"{(rows + 1) * world.data_size}.")
    sizes = [size for size in range(1, rows + 1) if rows % size == 0]
    if args.micro_batch_size not in (None, *sizes):
        raise Stop(f"--micro-batch-size {args.micro_batch_size} does not divide the {rows} rows a "
                   f"device gets of --global-batch-size. Use one of {sizes}.")
    if args.pp > 1:
        even = args.schedule in ("interleaved", "zero-bubble")  # these go in rounds of --pp
        sizes = [s for s in sizes if rows // s >= args.pp and not (even and rows // s % args.pp)]
        if not sizes or args.micro_batch_size not in (None, *sizes):
            fix = f"--global-batch-size {math.ceil(rows / args.pp) * args.pp * world.data_size}"
            raise Stop(f"{args.schedule} needs {'a multiple of' if even else 'at least'} {args.pp} "
                       f"micro-batches from a pipeline's {rows} rows. Use "
                       f"{f'a --micro-batch-size of {sizes}' if sizes else fix}.")
        sizes = [s for s in sizes if s == 1 or rows // s >= 4 * args.pp]  # for a small bubble
    return args.micro_batch_size or max(s for s in sizes if s == 1 or s * args.seq_len <= 4096)


def choose_schedule(args: Args, config: Config, rows: int) -> None:
    """Fill in the defaults that depend on the model and the data."""
    args.max_steps = args.max_steps or math.ceil(args.epochs * (rows // args.global_batch_size))
    if args.max_steps == 0:
        raise Stop("--epochs is 0. Use more than 0.")
    if args.warmup_steps is None:
        args.warmup_steps = min(args.max_steps // 20, 2000)
    if args.lr is None:  # wider models need smaller steps, and trained ones a tenth of those
        from_scratch = min(0.5 / config.get_text_config().hidden_size, 3e-3)
        args.lr = from_scratch if args.from_scratch else from_scratch / 10


@dataclass
class World:
    """Where this process computes."""

    device: torch.device
    dtype: torch.dtype
    rank: int
    size: int
    hosts: dist.ProcessGroup  # joins the ranks' CPUs, so using it never waits for a GPU
    local_rank: int
    names: list[str]  # of all ranks, with host and process id
    data_rank: int  # ranks that read the same rows count as one here
    data_size: int
    waited: float = 0.0  # seconds of this step that its CPU spent waiting for other ranks
    marks: list[Any] = field(default_factory=list)  # moments of this step, on the device's clock


def together(world: World, work: Callable[[], Any]) -> Any:
    """Do the work, then wait for all ranks. A Stop on any of them is raised on all."""
    result, reason = None, ""
    try:
        result = work()
    except Stop as stop:
        reason = f"{world.names[world.rank]}: {stop}" if world.rank else str(stop)
    if sum_over_ranks(int(bool(reason)), world):
        reasons = [""] * world.size
        dist.all_gather_object(reasons, reason, group=world.hosts)
        raise Stop(next(filter(None, reasons)))
    return result


def on_rank_0(world: World, work: Callable[..., Any], *arguments: Any) -> Any:
    return together(world, lambda: work(*arguments) if world.rank == 0 else None)


def sum_over_ranks(count: int, world: World) -> int:
    total, start = torch.tensor(count), time.perf_counter()
    dist.all_reduce(total, group=world.hosts)
    world.waited += time.perf_counter() - start
    return int(total)


def setup(args: Args) -> World:
    if "RANK" not in os.environ:
        sys.exit("error: this chapter runs as several processes. Start it with torchrun.")
    rank, local_rank = int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])
    gc.freeze()  # or each full garbage collection would walk all that the imports made
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")  # checkpoints, one process
    if rank > 0 or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
    if torch.cuda.is_available():
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        native = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    else:
        device = torch.device("cpu")
        native = "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"
    args.precision = args.precision or native
    if args.pp > 1 and args.schedule == "zero-bubble":  # see check_layout
        args.compile = bool(args.compile)
    args.compile = device.type == "cuda" if args.compile is None else args.compile
    timeout = timedelta(seconds=max(args.timeout, 1))
    on_gpu = "cpu:gloo,cuda:nccl" if args.cpu_offload else "nccl"  # gloo for the gradient's norm
    dist.init_process_group(on_gpu if device.type == "cuda" else "gloo", timeout=timeout)
    if args.cpu_offload and sys.platform == "linux":  # torchrun would leave AdamW a single thread
        cores = len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_WORLD_SIZE"])
        torch.set_num_threads(max(cores, 1))
    hosts = dist.new_group(backend="gloo", timeout=timedelta(days=1))  # tokenizing can take hours
    names = [""] * dist.get_world_size()
    name = f"rank {rank} on {socket.gethostname()} (pid {os.getpid()})"
    dist.all_gather_object(names, name, group=hosts)
    signal.signal(signal.SIGUSR1, note_signal)
    data_size = max(len(names) // max(args.pp * args.tp, 1), 1)  # check_layout refuses a misfit
    return World(device, DTYPES[args.precision], rank, len(names), hosts, local_rank, names,
                 rank // max(args.tp, 1) % data_size, data_size)


@dataclass
class Job:
    """Everything that training needs, checked."""

    args: Args
    tokenizer: Tokenizer
    data: "Data"
    identity: Record  # what must not change when the run resumes
    model: Model
    export_dtype: torch.dtype


def prepare(args: Args, world: World) -> Job:
    """Read and check all input, cheapest first. Nothing in the run folder changes here."""
    check_args(args)
    args.from_scratch |= args.model == "tiny"
    config = load_config(args)
    tokenizer = tokenizer_for_data(args, config)
    data = load_data(args, config, tokenizer)
    check_layout(args, config, world)
    args.micro_batch_size = micro_batch_size(args, world)
    choose_schedule(args, config, len(data.train))
    identity = run_identity(args, data)
    check_resume(args.out, identity)
    check_room(args, config, world)
    check_family(config, data.packed, world.device)
    model = build_model(args, config)
    stop_at_end_token(model, tokenizer)
    return Job(args, tokenizer, data, identity, model, config.dtype or torch.float32)


def check_room(args: Args, config: Config, world: World) -> None:
    """Found out later, too little memory or disk would cost hours of a whole cluster."""
    model = skeleton(config)
    model.tie_weights()
    ranks = int(os.environ["LOCAL_WORLD_SIZE"])
    need, free = ranks * host_bytes(args, model, world.size), free_host_bytes()
    if need > free:
        raise Stop(f"the {ranks} ranks on {socket.gethostname()} need {need / 1e9:,.1f} GB of host "
                   f"memory, and {free / 1e9:,.1f} GB is free. Use more machines.")
    kept, count = checkpoints_in(args.out), model.num_parameters()
    done = int(kept[-1].name[5:]) if kept else 0
    last = min(args.max_steps, args.stop_at_step or args.max_steps)
    every = args.save_every or last
    saves = math.ceil(last / every) - done // every if last > done else 0
    new = min(saves, max(args.keep + 1 - len(kept), 1))  # the oldest goes only after a save
    need = count * (12 * new + (config.dtype or torch.float32).itemsize)
    if need > (free := shutil.disk_usage(args.out).free):
        raise Stop(f"{new} checkpoint(s) of {12 * count / 1e9:,.1f} GB and the model need "
                   f"{need / 1e9:,.1f} GB in {args.out}, and {free / 1e9:,.1f} GB is free. Make "
                   "room, or lower --keep.")


def host_bytes(args: Args, model: Model, ranks: int) -> int:
    """What one rank needs: its share of the state or of a save's copy, and a block to export."""
    shards = [4 * math.ceil(p.numel() * args.replicas / ranks) for p in model.parameters()]
    parts = groupby(model.named_parameters(), lambda item: part_of(item[0]))
    export = max(sum(p.nbytes for _, p in part) for _, part in parts)
    if not args.cpu_offload:
        return 3 * sum(shards) + export
    pinned = sum(2 ** (size - 1).bit_length() for size in shards)  # torch rounds those up
    gradients = 2 if args.global_batch_size * args.tp > args.micro_batch_size * ranks else 1
    return (1 + gradients) * pinned + 2 * sum(shards) + export


def free_host_bytes() -> int:
    """Slurm and containers limit a job through its control group, or one above it."""
    mine = Path("/proc/self/cgroup")
    group = Path(mine.read_text().rpartition("::")[2].strip() if mine.exists() else "")
    files = [Path(f"/sys/fs/cgroup{path}/memory.max") for path in (group, *group.parents)]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return min([psutil.virtual_memory().available, *(int(n) for n in limits if n != "max")])


def check_shared_folder(out: Path, world: World) -> None:
    """Every rank must find a file that rank 0 has only just made."""
    probe = out / SCRATCH / world.names[0]

    @explained(f"cannot write to {out}", DISK_FIX)
    def make() -> None:
        probe.parent.mkdir()
        probe.touch()

    def find() -> None:
        if not probe.exists():
            raise Stop(f"its --out {out} is not rank 0's folder. Use storage that all hosts share.")

    on_rank_0(world, make)
    together(world, find)
    on_rank_0(world, shutil.rmtree, probe.parent)


def check_same_job(job: Job, world: World) -> None:
    paths = ("model", "tokenizer", "data", "eval_data", "out")  # compared by content instead
    flags = {f"--{k.replace('_', '-')}": v for k, v in vars(job.args).items() if k not in paths}
    jobs: list[Record] = [{}] * world.size
    mine = job.identity | {"--eval-data": summary(job.data.held_out)} | flags
    dist.all_gather_object(jobs, mine, group=world.hosts)
    for name, theirs in zip(world.names, jobs, strict=True):
        for flag, value in theirs.items():
            if value != jobs[0][flag]:
                raise Stop(f"{name} has another {flag} ({value}) than rank 0 ({jobs[0][flag]}). "
                           "Give every host the same files and flags.")


# ---- Data: files become rows of tokens once; a step's batch depends on seed and step alone ----


@dataclass
class Data:
    train: datasets.Dataset
    held_out: datasets.Dataset
    packed: bool  # whether a row may hold several examples that must not see each other


def load_data(args: Args, config: Config, tokenizer: Tokenizer) -> Data:
    config, limit = config.get_text_config(), length_limit(config)
    if (args.seq_len or 0) > limit:
        raise Stop(f"--seq-len {args.seq_len} is above the model's {limit}. Use {limit} or less.")
    load = partial(load_rows, args, tokenizer, config.vocab_size, limit)
    rows = load(args.data, ["train"])
    if args.eval_data:
        train, held_out = rows, load(args.eval_data, ["validation", "test", "train"])
    else:
        spare = max(len(rows) - args.global_batch_size, 0)
        count = min(math.ceil(len(rows) * 0.02), 512, spare)
        if args.eval_fraction is not None:
            count = math.ceil(round(len(rows) * args.eval_fraction, 6))
        cut = len(rows) - count
        train, held_out = rows.take(cut), rows.skip(cut) if count else rows.take(0)
    if len(train) < args.global_batch_size:
        raise Stop(f"--data leaves {len(train)} rows to train on, less than one batch of "
                   f"{args.global_batch_size}. Add data, or lower --global-batch-size, --seq-len "
                   "or --eval-fraction.")
    longest = max(pc.max(pc.list_value_length(part.data["tokens"])).as_py() or 0
                  for part in (train, held_out))
    if longest > (args.seq_len or longest):
        raise Stop(f"the tokenized data has rows of {longest} tokens, above --seq-len "
                   f"{args.seq_len}. Use --seq-len {longest}, or shorter rows.")
    args.seq_len = args.seq_len or longest
    return Data(train, held_out, "positions" in train.column_names + held_out.column_names)


def length_limit(config: Config) -> int:
    limit = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    return limit if limit > 0 else sys.maxsize


def load_rows(
    args: Args, tokenizer: Tokenizer, vocab: int, limit: int, name: str | None, splits: list[str]
) -> datasets.Dataset:
    """Rows of tokens, memory-mapped from the `datasets` cache and made only if they are absent."""
    sources, version = find_sources(name, args.data_config, splits)
    column, length = args.text_column.lower(), args.seq_len or min(256, limit)

    def rows() -> Iterator[Record]:
        records = chain.from_iterable(read_records(source, column) for source in sources)
        first = next(records, {})
        records = chain([first] if first else [], records)
        tokenized, trainable = "input_ids" in first, False
        for row in map(as_row, records) if tokenized else pack(records, column, tokenizer, length):
            check_row(row, vocab, limit)
            trainable = trainable or bool((row.get("labels", row["tokens"])[1:] != IGNORE).any())
            checksum = zlib.crc32(np.concatenate(list(row.values()), dtype=np.int64).data)
            small = row["tokens"].astype(np.uint16 if vocab <= 2**16 else np.int32)
            yield row | {"tokens": small, "checksum": checksum}
        if not trainable:
            raise Stop(f"{name} has nothing to train on: it is empty, all its labels are -100, or "
                       "its text is under one row. Add data, or lower --seq-len.")

    key = Hasher.hash(["rows-1", version, tokenizer, column, length, vocab, limit])
    with explained(f"cannot turn {name} into rows", "Check the data, and the space in HF_HOME."):
        return datasets.Dataset.from_generator(rows, fingerprint=key).with_format("numpy")


def find_sources(name: str | None, subset: str | None, splits: list[str]) -> tuple[list[Any], Any]:
    """The files or tables behind a name, and a value that changes whenever they do."""
    if name is None:
        return [[{"text": topics[topic]} for topic in sorted(topics)]], topics
    path = Path(name, "rows.parquet" if is_prepared(name) else "").absolute()
    saved = (path / "state.json").exists() or (path / "dataset_dict.json").exists()
    visible = [file for file in sorted(path.rglob("*")) if "/." not in f"/{file.relative_to(path)}"]
    files = [file for file in visible or [path] if file.is_file()]
    stamps = [(str(file), file.stat().st_size, file.stat().st_ctime_ns) for file in files]
    if path.exists() and not saved:
        if known := [file for file in files if file.suffix.lower() in FILE_TYPES]:
            return known, stamps
        raise Stop(f"{name} holds no file of a known type. Use one of {', '.join(FILE_TYPES)}.")
    if not saved and (path.suffix.lower() in FILE_TYPES or name.startswith(("/", "."))):
        raise Stop(f"there is no file or folder {name}. Check the path.")
    with explained(f"{name} is neither a local path nor a Hub dataset that can be read",
                   "Check the name, --data-config and `hf auth login`."):
        table = datasets.load_from_disk(path) if saved else datasets.load_dataset(name, subset)
    if isinstance(table, dict):
        if not set(splits) & set(table):
            raise Stop(f"{name} has the splits {list(table)}. Use data with a {splits[0]} split.")
        table = next(table[split] for split in splits if split in table)
    return [table], (stamps, table._fingerprint)


def is_prepared(name: str | None) -> bool:
    return name is not None and Path(name, "prepared.json").exists()


def read_records(source: Any, column: str) -> Iterator[Record]:
    """The records of one file or table, with column names in lower case."""
    name = source if isinstance(source, Path) else "the data"
    with explained(f"cannot read {name}", "Mend the file; text must be saved as UTF-8."):
        for record in read_file(source, column) if isinstance(source, Path) else source:
            record = by_column(record)
            if column not in record and "input_ids" not in record:
                raise Stop(f"{name} has no column '{column}'. Its columns are {list(record)}: "
                           "name one with --text-column.")
            yield record


def by_column(record: Record) -> Record:
    return {key.strip().lower(): value for key, value in record.items()}


def read_file(path: Path, column: str) -> Iterator[Record]:
    with path.open(encoding="utf-8-sig") as file:
        match path.suffix.lower():
            case ".txt":
                yield {column: file}  # one document, left open because it may be huge
            case ".parquet":
                for batch in pq.ParquetFile(path).iter_batches(256):
                    yield from batch.to_pylist()
            case ".json" | ".jsonl":
                first = file.readline()
                if first.lstrip().startswith("["):
                    yield from json.loads(first + file.read())
                    return
                for number, line in enumerate(chain([first], file), 1):
                    with explained(f"line {number} of {path} is not JSON", "Mend that line."):
                        yield from [json.loads(line)] if line.strip() else []
            case _:  # the csv module, unlike pandas, leaves cells such as NA and 007 as they are
                csv.field_size_limit(2**31 - 1)
                header = next((line for line in file if line.strip()), "")
                delimiter = max("\t" if path.suffix == ".tsv" else ",;\t", key=header.count)
                table = csv.DictReader(chain([header], file), delimiter=delimiter, strict=True)
                names = [name.strip().lower() for name in table.fieldnames or [] if name.strip()]
                if len(set(names)) < len(names):
                    raise Stop(f"{path} has two columns of one name among {names}. Rename one.")
                for record in table:
                    if None in record:
                        raise Stop(f"line {table.line_num} of {path} has more cells than the header"
                                   f" {names}. The header must come first, and cells with "
                                   f"{delimiter!r} need quotes.")
                    yield record


def pieces(records: Iterator[Record], column: str) -> Iterator[tuple[str, bool]]:
    """Text in short pieces, each with whether it ends a document."""
    for record in records:
        document = record[column] or ""
        if not isinstance(document, str) and not hasattr(document, "read"):
            raise Stop(f"column '{column}' holds {document!r:.40}, which is not text. Name a "
                       "column of text with --text-column.")
        stream: TextIO = StringIO(document) if isinstance(document, str) else document
        with explained(f"cannot read {getattr(stream, 'name', '')}", "Save it as UTF-8."):
            text = stream.read(8192)
            if len(text) < 8192 and not text.strip():
                continue
            while more := stream.read(8192):
                # Tokens begin at spaces, so a cut before one leaves the tokens as they were.
                head = cut[0] if (cut := re.match(r"(?s).*\S(?= )", text)) else text
                yield head, False
                text = text[len(head) :] + more
        yield text, True


def pack(
    records: Iterator[Record], column: str, tokenizer: Tokenizer, length: int
) -> Iterator[Row]:
    """Join the documents, each closed by the end token, and cut the stream into full rows."""
    start = start_tokens(tokenizer)
    texts, stream = pieces(records, column), list(start)
    while batch := list(islice(texts, 256)):
        encoded = tokenizer([text for text, _ in batch], add_special_tokens=False).input_ids
        for ids, (_, ends) in zip(encoded, batch, strict=True):
            stream += [*ids, tokenizer.eos_token_id, *start] if ends else ids
        full = len(stream) // length * length
        yield from ({"tokens": row} for row in np.reshape(stream[:full], (-1, length)))
        del stream[:full]


def start_tokens(tokenizer: Tokenizer) -> list[int]:
    """BOS, if the tokenizer puts it before a text."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]


def as_row(record: Record) -> Row:
    """A tokenized record as it is, less any padding that its attention_mask marks."""
    with explained("a tokenized row is malformed", "Make its columns equally long lists of ids."):
        ids = record["input_ids"]
        columns = {"tokens": ids, "labels": record.get("labels") or ids}
        if "position_ids" in record:
            columns["positions"] = record["position_ids"]
        real = np.array(record.get("attention_mask") or [1] * len(ids), bool)
        return {name: np.array(values, np.int32)[real] for name, values in columns.items()}


def check_row(row: Row, vocab: int, limit: int) -> None:
    labels = row.get("labels", row["tokens"])
    ids = np.concatenate([row["tokens"], labels[labels != IGNORE]])
    if (bad := ids[(ids < 0) | (ids >= vocab)]).size:
        raise Stop(f"the data has token id {bad[0]}, outside the model's vocabulary of {vocab}. "
                   "Tokenize it with the model's own tokenizer.")
    positions = row.get("positions", np.zeros(1))
    if len(labels) > limit or ((positions < 0) | (positions >= limit)).any():
        raise Stop(f"a row of {len(labels)} tokens has positions outside the model's {limit}. "
                   "Use shorter rows.")


class Batch(NamedTuple):
    input_ids: Tensor  # [rows, seq_len]
    position_ids: Tensor  # [rows, seq_len]
    predictors: Tensor  # [targets]: flat indices of the positions that have a target
    targets: Tensor  # [targets]: the token that follows each of those


def collate(rows: list[Row], size: int, length: int, device: torch.device) -> Batch:
    """Pad to one shape, so that compiled code is reused, and find the targets on the host."""
    input_ids = np.zeros((size, length), np.int64)
    labels = np.full((size, length), IGNORE)
    positions = np.tile(np.arange(length), (size, 1))
    for index, row in enumerate(rows):
        filled = np.s_[index, : len(row["tokens"])]
        input_ids[filled] = row["tokens"]
        labels[filled] = row.get("labels", row["tokens"])
        positions[filled] = row.get("positions", positions[filled])
    # A position predicts the next token, unless that one is ignored or begins another example.
    row_of, column_of = np.nonzero((labels[:, 1:] != IGNORE) & (np.diff(positions) == 1))
    arrays = input_ids, positions, row_of * length + column_of, labels[row_of, column_of + 1]
    tensors = [torch.from_numpy(array) for array in arrays]
    if device.type == "cuda":  # only a copy from pinned memory lets the host run ahead
        tensors = [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]
    return Batch(*tensors)


def micro_batches(
    table: datasets.Dataset, indices: np.ndarray, args: Args, world: World
) -> Iterator[Batch]:
    size = args.micro_batch_size
    # Ranks take micro-batches in turn. All get equally many, if need be empty ones at the end.
    for first in range(0, len(indices), size * world.data_size):
        start = first + size * world.data_rank
        rows = [table[int(index)] for index in indices[start : start + size]]
        yield collate(rows, size, args.seq_len, world.device)


@lru_cache(maxsize=1)
def shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen, so a run also resumes under a newer NumPy.
    return np.random.RandomState(seed_for(seed, "epoch", epoch)).permutation(rows)


def seed_for(*parts: object) -> int:
    return int(Hasher.hash_bytes(repr(parts).encode()), 16) % 2**32


def batch_for_step(step: int, data: Data, args: Args, world: World) -> list[Batch]:
    size = args.global_batch_size
    epoch, place = divmod(step - 1, len(data.train) // size)
    indices = shuffled(len(data.train), args.seed, epoch)[place * size : (place + 1) * size]
    return list(micro_batches(data.train, indices, args, world))


# ---- The model ----


def load_config(args: Args) -> Config:
    if args.model == "tiny":
        return AutoConfig.for_model("llama", **TINY)
    with explained(f"--model {args.model} is not a folder or Hub model that transformers can read",
                   "Check the name; for a gated model, run `hf auth login`."):
        config = AutoConfig.from_pretrained(args.model, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise Stop(f"--model {args.model} is quantized. Train its unquantized release.")
    return config


def load_tokenizer(args: Args, config: Config) -> Tokenizer:
    if args.model == "tiny" and not args.tokenizer:
        return transformers.ByT5Tokenizer()
    name = args.tokenizer or args.model
    with explained(f"cannot load a tokenizer from {name}", "Name one with --tokenizer."):
        if Path(name).is_file():
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=name)
        else:
            tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
    if tokenizer.eos_token is None:  # a bare tokenizer.json does not say which token ends a text
        known = [token for token in END_TOKENS if token in tokenizer.get_vocab()]
        tokenizer.add_special_tokens({"eos_token": (known or END_TOKENS)[0]})
    if args.from_scratch and args.tokenizer:  # the config was written for another tokenizer
        config = config.get_text_config()
        if not 0 <= config.vocab_size - len(tokenizer) < 1024:  # a little more is padding
            config.vocab_size = len(tokenizer)
        for role in ("bos_token_id", "eos_token_id", "pad_token_id"):
            setattr(config, role, getattr(tokenizer, role))
    return tokenizer


def tokenizer_for_data(args: Args, config: Config) -> Tokenizer:
    """Prepared data brings the chat template and the stop token that the model is to learn."""
    folders = list(filter(is_prepared, [args.data, args.eval_data]))
    if folders and args.from_scratch and args.model != "tiny":  # new weights fit any tokenizer
        args.tokenizer = args.tokenizer or folders[0]
    tokenizer = load_tokenizer(args, config)
    for folder in folders:
        with explained(f"{folder} is damaged", "Run `ladder prepare` again."):
            notes = json.loads(Path(folder, "prepared.json").read_text())
            if notes["format"] > PREPARED_FORMAT:
                raise Stop(f"{folder} has format {notes['format']}. Use a newer train_llm.py.")
            theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        same_template = folder == folders[0] or theirs.chat_template == tokenizer.chat_template
        if theirs.get_vocab() != tokenizer.get_vocab() or not same_template:
            raise Stop(f"{folder} was prepared for another tokenizer, that of {notes['model']}. "
                       f"Train that model, or prepare the data again for {args.model}.")
        args.seq_len = args.seq_len or notes["seq_len"]
        if notes["seq_len"] > args.seq_len:
            raise Stop(f"{folder} was prepared for --seq-len {notes['seq_len']}, above "
                       f"{args.seq_len}. Use that length, or prepare it again.")
        tokenizer = theirs
    return tokenizer


def stop_at_end_token(model: Model, tokenizer: Tokenizer) -> None:
    """Training teaches the model to end with this token, so `generate` must stop there."""
    settings = model.generation_config
    stops = np.ravel([] if settings.eos_token_id is None else settings.eos_token_id).tolist()
    if tokenizer.eos_token_id not in stops:
        settings.eos_token_id = [tokenizer.eos_token_id, *stops]


def model_options(config: Config) -> Record:
    # fp32 master weights: in 16 bits, most small updates would round to nothing.
    options = {"config": deepcopy(config), "dtype": torch.float32, "trust_remote_code": False}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the fused kernel leaves the cap out
    return options


def skeleton(config: Config) -> Model:
    """The model with real buffers, but weights that are only shapes on the meta device."""
    with init_empty_weights(include_buffers=False):
        return AutoModelForCausalLM.from_config(**model_options(config))


def part_of(name: str) -> str:
    """The block that a weight is in, such as model.layers.7, or else the weight itself."""
    return re.sub(r"(\.\d+)\..*", r"\1", name)


def initial_weights(config: Config, seed: int) -> Iterator[tuple[str, Tensor]]:
    """The family's own initialization, a block at a time, so no one needs room for all of it."""
    model = skeleton(config)
    empty = dict(model.named_parameters())
    for part, names in groupby(empty, part_of):
        weights = {name: torch.full(empty[name].shape, math.nan) for name in names}
        model.load_state_dict(empty | weights, strict=False, assign=True)
        model.apply(lambda module: setattr(module, "_is_hf_initialized", False))
        torch.manual_seed(seed_for(seed, part))
        model.initialize_weights()  # does nothing to the weights that are still on meta
        if any(weight.isnan().any() for weight in weights.values()):
            raise Stop(f"the {config.model_type} family cannot start from scratch: transformers "
                       f"does not initialize all of {part}. Start from trained weights.")
        yield from weights.items()


def build_model(args: Args, config: Config) -> Model:
    """The model without its weights, which fill_weights puts straight into the shards."""
    model = skeleton(config)
    model.tie_weights()
    if args.recompute and not blocks_of(model):
        raise Stop(f"the {config.model_type} family names no blocks. Leave out --recompute.")
    if not args.from_scratch:
        if not checkpoints_in(args.out):  # download the weights, and check them before any is read
            locate_weights(args.model, model)
        if cached_file(args.model, "generation_config.json", **OPTIONAL):
            model.generation_config = transformers.GenerationConfig.from_pretrained(args.model)
    return model


def locate_weights(source: str, model: Model) -> dict[str, tuple[str, str]]:
    """The file and key of each of the model's weights."""
    with explained(f"cannot shard the weights of {source}, of the {model.config.model_type} family",
                   "They must be safetensors under the model's own names; or use --from-scratch."):
        names = ["model.safetensors"]
        if not cached_file(source, names[0], **OPTIONAL):
            index = Path(cached_file(source, "model.safetensors.index.json")).read_text()
            names = sorted(set(json.loads(index)["weight_map"].values()))
        files = [cached_file(source, name) for name in names]
        stored = {key: (file, key) for file in files for key in safe_open(file, "pt").offset_keys()}
        # Some files, such as GPT-2's, hold the model without the prefix of its body.
        stored = {f"{model.base_model_prefix}.{key}": stored[key] for key in stored} | stored
        wanted = weights_of(model)
        for name, weight in wanted.items():
            if name not in stored or read_weight(*stored[name]).get_shape() != list(weight.shape):
                raise ValueError(f"it lacks {name} of shape {list(weight.shape)}")
        for name, twin in model.all_tied_weights_keys.items():
            if name in stored and not read_weight(*stored[name])[:8].equal(
                    read_weight(*stored[twin])[:8]):
                raise ValueError(f"its config ties {name} to {twin}, but they differ")
        return {name: stored[name] for name in wanted}


def read_weight(file: str, key: str) -> Any:
    """A stored tensor that is read only where it is sliced."""
    return safe_open(file, "pt").get_slice(key)


def fill_weights(job: Job) -> None:
    args, mine = job.args, own_weights(job.model)
    if args.from_scratch:
        wholes = initial_weights(job.model.config, args.seed)
    else:
        located = locate_weights(args.model, job.model)
        wholes = ((name, read_weight(*place)) for name, place in located.items())
    for name, whole in wholes:
        if isinstance(weight := mine.get(name), DTensor):
            shape, offset = compute_local_shape_and_global_offset(
                weight.shape, weight.device_mesh, weight.placements)
            box = tuple(slice(at, at + size) for at, size in zip(offset, shape, strict=True))
            if math.prod(shape):
                weight.to_local().copy_(whole[box])
        elif weight is not None:  # a buffer, which every rank holds whole
            weight.copy_(whole[...])


def blocks_of(model: Model) -> list[nn.Module]:
    kinds = set(model._no_split_modules or ())
    return [m for m in model.modules() if kinds & {kind.__name__ for kind in type(m).__mro__}]


def parallelize(job: Job, world: World) -> nn.Module:
    """Put the model on its device, and return the module that maps a batch to its loss."""
    mesh = build_mesh(job.args, world)
    if job.args.pp > 1:
        return Pipeline(job, mesh, world)
    model_loss = ModelLoss(job.model, world.dtype, job.args.compile).train()
    with explained(f"cannot shard the {job.model.config.model_type} family", "Use chapter 03."):
        shard(model_loss, mesh, job.args, world)
    allocate(model_loss, world.device, job.args.cpu_offload)
    return model_loss


def build_mesh(args: Args, world: World) -> DeviceMesh:
    """The ranks as a grid. The last axis varies fastest, so it joins neighbours in a machine."""
    axes = {"pp": args.pp, "replica": args.replicas, "shard": world.data_size // args.replicas}
    axes["tp"] = args.tp
    mesh = init_device_mesh(world.device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    for group in mesh.get_all_groups():
        group.set_timeout(timedelta(seconds=args.timeout))
    return mesh


def shard(model_loss: "ModelLoss", mesh: DeviceMesh, args: Args, world: World) -> None:
    """Each call of fully_shard makes one group of weights, gathered when its module runs."""
    model = model_loss.model
    if args.tp > 1:  # first, so that FSDP then shards each rank's slice
        split_matrices(model, mesh["tp"])
    # Gather in 16 bits, but add up gradients in 32.
    precision = MixedPrecisionPolicy(world.dtype, torch.float32, cast_forward_inputs=False)
    mesh = mesh["replica", "shard"] if args.replicas > 1 else mesh["shard"]
    options: Record = {"mesh": mesh, "mp_policy": precision}
    if args.pp > 1:  # gather a stage once a step, not for each of its many micro-batches
        options["reshard_after_forward"] = False
    if args.cpu_offload:  # a copy from or to pinned memory runs beside the GPU's own work
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=world.device.type == "cuda")
    blocks = [fully_shard(block, **options) for block in blocks_of(model)]
    for block, following in pairwise(blocks if args.cpu_offload else ()):
        block.set_modules_to_forward_prefetch([following])
    if args.pp == 1 and not model.all_tied_weights_keys:  # tied weights must be in one group
        fully_shard(model.get_input_embeddings(), **options)
    fully_shard(model_loss, **options)  # the rest, with the head, which the loss uses directly


def split_matrices(model: Model, mesh: DeviceMesh) -> None:
    """Attention and MLP are split by heads and neurons; all between them by token position."""
    by_position, whole = Shard(1), Replicate()
    known = {"colwise": styles.ColwiseParallel(),
             "rowwise": styles.RowwiseParallel(output_layouts=by_position),
             # Qwen3's norms of each head: here the heads are the axis that is split.
             "replicated_with_grad_allreduce": styles.SequenceParallel(sequence_dim=2,
                                                                       use_local_output=True)}
    plan: Record = {path.removeprefix("layers.*."): known[style]
                    for path, style in model.config.base_model_tp_plan.items()
                    if path.startswith("layers.")}
    plan |= {
        "*layernorm": styles.SequenceParallel(),
        "self_attn": styles.PrepareModuleInput(
            input_kwarg_layouts={"hidden_states": by_position},
            desired_input_kwarg_layouts={"hidden_states": whole}),
        "mlp": styles.PrepareModuleInput(input_layouts=by_position, desired_input_layouts=whole),
    }
    for block in blocks_of(model):
        styles.parallelize_module(block, mesh, plan)

    # transformers sizes its masks by the embedding's output, so rows are cut only after that.
    cut = styles.PrepareModuleInput(input_layouts=whole, desired_input_layouts=by_position,
                                    use_local_output=True)
    styles.parallelize_module(blocks_of(model)[0], mesh, cut)
    # A rank's share of the vocabulary gives only a part of the head's input gradient.
    body, has_head = model.model, not isinstance(model.lm_head, Skip)
    gradient = [Partial() if has_head else whole]
    styles.parallelize_module(body.norm, mesh, styles.SequenceParallel())
    body.norm.register_forward_hook(lambda _, __, out: out.full_tensor(grad_placements=gradient))

    # Both ends are split by vocabulary. Each gets a new weight, so a tie must be made again.
    has_embedding = not isinstance(body.embed_tokens, Skip)
    if has_embedding:
        by_rows = styles.RowwiseParallel(input_layouts=whole)
        styles.parallelize_module(body.embed_tokens, mesh, by_rows)
        # FSDP warns of a module that returns a view.
        body.embed_tokens.register_forward_hook(lambda _, __, out: out.clone())
    if has_head:
        styles.parallelize_module(model.lm_head, mesh, styles.ColwiseParallel())
    if has_embedding and has_head:
        model.tie_weights()


def allocate(module: nn.Module, device: torch.device, offload: bool = False) -> None:
    """Give the shards memory. to_empty also wipes buffers, such as the rotary frequencies."""
    buffers = dict(module.named_buffers(remove_duplicate=False))
    module.to_empty(device="cpu" if offload else device)
    for name, values in buffers.items():
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, values.to(device))


def speed_up(job: Job) -> None:
    if job.args.compile:
        for block in blocks_of(job.model):  # in place: names stay, and all blocks share the code
            block.forward = torch.compile(block.forward, dynamic=False)
    if job.args.recompute:  # around the compiled block: the other way round, nothing is compiled
        for block in blocks_of(job.model):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    if torch.cuda.is_available():
        choose_attention(job, *torch.cuda.get_device_capability())
    # To learn whether rows are packed, transformers would wait for the GPU. We know already.
    masking_utils.find_packed_sequence_indices = lambda ids: (
        (ids.diff(prepend=ids[:, :1] - 1) != 1).cumsum(dim=1) if job.data.packed else None
    )


def choose_attention(job: Job, major: int, minor: int) -> None:
    """For a GPU of that compute capability."""
    args, config = job.args, job.model.config
    # Only SDPA's flash kernel takes keys that several heads share. Where that cannot run, repeat
    # the keys, or SDPA would keep a score for every pair of tokens.
    if major < 8 or args.precision == "fp32":
        sdpa_attention.use_gqa_in_sdpa = lambda *_: False
    # Given the mask of packed rows, SDPA computes every masked block. FlexAttention skips those.
    # It has no dropout, and its tiles for wide heads overflow smaller cards, such as 8.6 and 8.9.
    widths = (64,) if minor else (64, 128)
    if (job.data.packed and args.compile and args.precision == "bf16"
            and config.model_type in PLAIN_FAMILIES and not config.attention_dropout
            and job.model.model.layers[0].self_attn.head_dim in widths):
        job.model.set_attn_implementation("flex_attention")


# ---- The loss ----


def token_loss(
    logits: Tensor, targets: Tensor, share: Tensor, scale: float, cap: float | None,
    group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """`share` times each token's cross-entropy, and its gradient with respect to the logits."""
    scores = logits.float() if scale == 1 else logits.float() * scale
    slope = share * scale
    if cap:
        squashed = torch.tanh(scores / cap)
        scores, slope = squashed * cap, slope * (1 - squashed**2)
    columns = targets[:, None].clamp(0, scores.shape[1] - 1)
    mine = (columns == targets[:, None]).float()  # a token's loss is on the rank with its target
    top = across(group, dist.ReduceOp.MAX, scores.amax(dim=1, keepdim=True))
    odds = (scores - top).exp_()
    total = across(group, dist.ReduceOp.SUM, odds.sum(dim=1, keepdim=True))
    losses = total.log() - (scores.gather(1, columns) - top)
    # The gradient of cross-entropy is the probabilities, less one at the target. That entry goes
    # in after the rounding, so that compiled code need not write out the rest in 32 bits.
    at_target = (torch.exp(-losses) - mine) * slope.expand_as(scores).gather(1, columns)
    gradient = odds.mul_(slope / total).to(logits.dtype)
    return losses * mine * share, gradient.scatter_(1, columns, at_target.to(logits.dtype))


def across(group: dist.ProcessGroup | None, operation: Any, values: Tensor) -> Tensor:
    """Combine a number for each token among the ranks that split the vocabulary, if any do."""
    if group:
        dist.all_reduce(values, operation, group)
    return values


class HeadLoss(torch.autograd.Function):
    """The output layer and the loss together, a chunk of tokens at a time.

    Each chunk's gradients are taken at once, so its logits are neither kept nor computed twice.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor,
        loss_of: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], training: bool,
    ) -> Tensor:
        total = hidden.new_zeros((), dtype=torch.float32)
        if training:
            d_hidden = torch.empty_like(hidden)
            d_weight = torch.zeros_like(weight, dtype=torch.float32)
            d_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
            ctx.save_for_backward(d_hidden, d_weight, d_bias)
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        size = min(max(weight.shape[1], 256), 2048)  # logits about as large as the weight
        for start in range(0, len(targets), size):
            chunk = slice(start, start + size)
            losses, d_logits = loss_of(F.linear(hidden[chunk], weight, bias), targets[chunk])
            total += losses.sum()
            if training:
                d_hidden[chunk] = d_logits @ weight
                if hidden.dtype == torch.float32:
                    d_weight.addmm_(d_logits.T, hidden[chunk])
                else:  # multiply in 16 bits, but add up in 32
                    d_weight += d_logits.T @ hidden[chunk]
                if d_bias is not None:
                    d_bias += d_logits.sum(dim=0)
        return total

    @staticmethod
    def backward(ctx: Any, *d_total: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if d is None else d * d_total[0] for d in ctx.saved_tensors]
        return *gradients, None, None, None


class ModelLoss(nn.Module):
    """An unmodified model, from a batch to `share` times the summed loss of its targets."""

    def __init__(self, model: Model, dtype: torch.dtype, compiled: bool = False) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype
        # What some families do to their logits. check_family refuses those that do more.
        config = model.config.get_text_config().to_dict()
        scale = (config.get("logit_scale") or 1) / (config.get("logits_scaling") or 1)
        loss = partial(token_loss, scale=scale, cap=config.get("final_logit_softcapping"))
        self.token_loss = torch.compile(loss, dynamic=True) if compiled else loss

    def body(self, batch: Batch) -> Tensor:
        ids, positions = batch.input_ids, batch.position_ids
        with torch.autocast(ids.device.type, self.dtype, enabled=self.dtype != torch.float32):
            # Given a cache or an attention_mask, packed examples would attend to each other.
            return self.model.base_model(input_ids=ids, position_ids=positions, use_cache=False)[0]

    def forward(self, batch: Batch, share: float) -> Tensor:
        hidden = self.body(batch).flatten(0, 1).index_select(0, batch.predictors).to(self.dtype)
        head = self.model.get_output_embeddings()
        loss_of = partial(self.token_loss, share=torch.full((), share, device=hidden.device))
        training = torch.is_grad_enabled()
        weight, targets = head.weight, batch.targets
        if isinstance(weight, DTensor):  # count tokens from this rank's first row of the head
            mesh = weight.device_mesh
            targets = targets - mesh.get_local_rank() * math.ceil(len(weight) / mesh.size())
            weight, loss_of = weight.to_local(), partial(loss_of, group=mesh.get_group())
        return HeadLoss.apply(hidden, weight, head.bias, targets, loss_of, training)


@torch.no_grad()
def check_family(config: Config, packed: bool, device: torch.device) -> None:
    """Refuse a family unless ModelLoss, on a padded row, gives the model's own loss."""
    refusal = f"the {config.model_type} family cannot be trained exactly"
    if getattr(config.get_text_config(), "output_router_logits", False):
        raise Stop(f"{refusal}: its router loss depends on how a batch is split. To train without "
                   "that loss, set output_router_logits to false in config.json.")
    with explained(refusal, "Use another model."):
        model = stand_in(config, device)

        def check(examples: list[np.ndarray], problem: str) -> None:
            positions = np.concatenate([np.arange(len(ids)) for ids in examples])
            row = {"tokens": np.concatenate(examples), "positions": positions}
            ours = ModelLoss(model, torch.float32)(collate([row], 1, 16, device), 1.0)
            alone = [torch.tensor(ids[None], device=device) for ids in examples]
            own = sum(5 * model(input_ids=x, labels=x, use_cache=False).loss for x in alone)
            if not math.isclose(ours, own, rel_tol=1e-4):
                raise ValueError(problem)

        first, second = np.arange(3, 15).reshape(2, 6) % config.get_text_config().vocab_size
        check([first], "its loss is not plain cross-entropy on the next token")
        if packed:
            check([first, second], "it lets the examples packed by position_ids see each other")


def stand_in(config: Config, device: torch.device) -> Model:
    """The model with random weights that share one tensor, so that any size fits one device."""
    model = skeleton(config)
    torch.manual_seed(0)
    empty, head = dict(model.named_parameters()), model.get_output_embeddings()
    noise = torch.randn(max(p.numel() for p in empty.values()), device=device)
    noise /= head.in_features**0.5
    weights = {name: noise[: p.numel()].view(p.shape) for name, p in empty.items()}
    # Gains near 1 let tokens mix, and large logits show whatever is done to them.
    weights |= {name: 1 + weights[name] for name in empty if empty[name].ndim == 1
                and name.endswith("weight")}
    model.load_state_dict(weights, strict=False, assign=True)
    head.weight = nn.Parameter(noise[: head.weight.numel()].view(head.weight.shape).flip(1) * 8)
    return model.to(device).eval()


# ---- The pipeline ----


def count_stages(args: Args) -> int:
    return args.pp * (2 if args.schedule == "interleaved" else 1)


def split_blocks(model: Model, stages: int) -> list[range]:
    """The blocks of each stage: at least one, and fewer beside the embedding and the head."""
    blocks = blocks_of(model)
    head = model.lm_head.weight.numel() / sum(p.numel() for p in blocks[0].parameters())
    # In units of a block. The embedding is as large as the head, but only looks rows up.
    extra, counts = [min(head, 1), *[0] * (stages - 2), head], [1] * stages
    for _ in blocks[stages:]:
        counts[min(range(stages), key=lambda stage: counts[stage] + extra[stage])] += 1
    return [range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True)]


class Skip(nn.Module):
    """Stands where another stage's module would be, so that names and numbers stay."""

    def forward(self, hidden: Tensor, **_: Any) -> Tensor:
        return hidden


def stage_of(model: Model, blocks: range) -> Model:
    """A model that shares a stage's modules with `model`, and skips all the others."""
    stage, body = copy(model), copy(model.model)
    stage._modules, body._modules = dict(stage._modules, model=body), dict(body._modules)
    body.layers = nn.ModuleList(b if i in blocks else Skip() for i, b in enumerate(body.layers))
    if blocks.start > 0:
        body.embed_tokens = Skip()  # so hidden states can come in as input_ids
    if blocks.stop < len(body.layers):
        body.norm, stage.lm_head = Skip(), Skip()
    return stage


class Stage(ModelLoss):
    """From token ids or the hidden states of the stage before, to hidden states or the loss."""

    work: Iterator[tuple[Batch, float, int]]  # every schedule runs forward passes in order

    def forward(self, incoming: Tensor) -> Tensor:  # type: ignore[override]
        batch, share, seed = next(self.work)
        batch = batch._replace(input_ids=incoming)
        torch.manual_seed(seed)
        if isinstance(self.model.lm_head, Skip):
            return self.body(batch).clone()  # zero-bubble detaches it, which a view forbids
        return super().forward(batch, share)


class Pipeline(nn.Module):
    """This rank's stages, and the schedule that runs micro-batches through all of them."""

    def __init__(self, job: Job, mesh: DeviceMesh, world: World) -> None:
        super().__init__()
        args, model, self.group = job.args, job.model, mesh.get_group("pp")
        self.first, self.last = self.group.rank() == 0, self.group.rank() == args.pp - 1
        self.micro_batches = args.global_batch_size // world.data_size // args.micro_batch_size
        self.blank = collate([], args.micro_batch_size, args.seq_len, world.device)
        split = split_blocks(model, count_stages(args))
        numbers = range(self.group.rank(), len(split), args.pp)
        stages = [Stage(stage_of(model, split[n]), world.dtype, args.compile) for n in numbers]
        for stage in stages:
            shard(stage, mesh, args, world)
        self.stages = nn.ModuleList(stages)
        allocate(self.train(), world.device)

        # Tied weights become two copies. Both go by the embedding's name, so they start, load and
        # are saved as one.
        self.tied = bool(model.all_tied_weights_keys) and (self.first or self.last)
        if self.tied and self.last:
            model.get_input_embeddings().weight = model.lm_head.weight
        model.tie_weights()
        self.copies = [model.lm_head.weight] if self.tied else []
        # NCCL needs all of a group's ranks in its first call, and only two swap those gradients.
        dist.all_reduce(torch.zeros(1, device=world.device), group=self.group)

        # Given the shapes that cross, the schedule needs no trial run to find them.
        ids, loss = self.blank.input_ids, torch.zeros((), requires_grad=True)
        hidden = torch.empty(*ids.shape, model.config.hidden_size, dtype=world.dtype, device="meta")
        crossing = [ids, *[hidden.requires_grad_()] * (len(split) - 1), loss]
        ends: Any = [
            pipelining.PipelineStage(stage, n, len(split), world.device, crossing[n],
                                     crossing[n + 1], group=self.group)
            for n, stage in zip(numbers, stages, strict=True)
        ]
        # `share` already weighs each micro-batch by its targets, so nothing may be averaged.
        self.schedule = SCHEDULES[args.schedule](
            ends[0] if args.schedule in ("gpipe", "1f1b") else ends, self.micro_batches,
            loss_fn=lambda loss, _: loss, scale_grads=False)

    def forward(self, batches: list[Batch], share: float, seed: int = 0) -> Tensor:
        """Forward, and in training backward too. The last rank returns the loss, the others 0."""
        batches = batches + [self.blank] * (self.micro_batches - len(batches))
        for n, stage in enumerate(self.stages):
            assert isinstance(stage, Stage)
            stage.work = iter([(b, share, seed_for(seed, n, i)) for i, b in enumerate(batches)])
        ids = [torch.cat([batch.input_ids for batch in batches])] if self.first else []
        losses: list[Tensor] = []
        run = self.schedule.step if self.training else self.schedule.eval
        run(*ids, target=torch.zeros(len(batches)), losses=losses, return_outputs=False)
        for weight in self.copies if self.training else ():
            self.add_twins_gradient(weight.grad.to_local())
        zero = torch.zeros((), device=self.blank.input_ids.device)
        return sum((loss.detach() for loss in losses), zero)

    def add_twins_gradient(self, mine: Tensor) -> None:
        theirs, twin = torch.empty_like(mine), self.group.size() - 1 - self.group.rank()
        swap = [dist.P2POp(op, tensor, group=self.group, group_peer=twin)
                for op, tensor in ((dist.isend, mine), (dist.irecv, theirs))]
        for request in dist.batch_isend_irecv(swap):
            request.wait()
        mine += theirs


# ---- Training ----


@dataclass
class Progress:
    """What a checkpoint holds besides tensors."""

    step: int = 0
    loss_scale: float = 2.0**16  # fp16 only: lifts small gradients above its smallest number
    steps_since_overflow: int = 0


def train(job: Job, world: World, cleanup: ExitStack) -> int:
    """Returns the exit status."""
    args = job.args
    model_loss = parallelize(job, world)
    if not checkpoints_in(args.out):
        together(world, partial(fill_weights, job))
    speed_up(job)
    optimizer = build_optimizer(job.model, args)
    state = partial(training_state, job.model, optimizer)
    progress = load_checkpoint(state(), args.out)
    last = min(args.max_steps, args.stop_at_step or args.max_steps)
    log_metrics = on_rank_0(world, open_logs, job, world, progress.step, last, cleanup)
    profiler = start_profiler(args, cleanup) if args.profile and world.rank == 0 else None
    saver = BackgroundSaver(job, world, cleanup)
    mark_end_of_backward(model_loss, world)
    end_watch, stop_signal = start_watch(progress, args, world), 0
    world.waited = 0.0  # start-up is no part of the first step
    while progress.step < last and not stop_signal:
        progress.step += 1
        metrics = train_step(model_loss, optimizer, progress, job, world)
        waits, stop_signal = compare_notes(world)
        metrics |= {"wait_s": max(waits), "slowest_rank": waits.index(min(waits))}
        if len(job.data.held_out) and due(progress.step, args.eval_every, last):
            metrics["eval_loss"] = evaluate(model_loss, job, world)
        on_rank_0(world, log_metrics, metrics)
        together(world, saver.report_failure)
        if progress.step == last or stop_signal:  # no step follows, so a copy would gain nothing
            saver.finish()
            save_checkpoint(state(), progress, job, world)
        elif due(progress.step, args.save_every, last):
            saver.start(state(), progress)
        if profiler:
            profiler.step()
    end_watch()
    if progress.step < last:
        log.info("stopped after step %d by %s", progress.step, signal.Signals(stop_signal).name)
        # SIGUSR1 asks for a pause. After SIGTERM, a launcher must not take the job for done.
        return 0 if stop_signal == signal.SIGUSR1 else 128 + stop_signal
    export_model(job, world)
    return 0


def due(step: int, every: int, last: int) -> bool:
    return step == last or (every > 0 and step % every == 0)


def build_optimizer(model: Model, args: Args) -> torch.optim.Optimizer:
    trained = [p for p in model.parameters() if p.requires_grad and not p.is_meta]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": args.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-8, fused=True)
    for p in trained:  # AdamW would wait for its first step, but a checkpoint loads in place
        moments = {"exp_avg": torch.zeros_like(p), "exp_avg_sq": torch.zeros_like(p)}
        optimizer.state[p] = {"step": torch.zeros((), device=p.device), **moments}
    return optimizer


def learning_rate(step: int, args: Args) -> float:
    """Linear warm-up, then half a cosine down to a tenth of the peak."""
    if step <= args.warmup_steps:
        return args.lr * step / args.warmup_steps
    done = (step - 1 - args.warmup_steps) / max(args.max_steps - 1 - args.warmup_steps, 1)
    return args.lr * (0.55 + 0.45 * math.cos(math.pi * done))


def train_step(
    model_loss: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress, job: Job,
    world: World,
) -> Record:
    args, step, start = job.args, progress.step, time.perf_counter()
    scale = progress.loss_scale if world.dtype == torch.float16 else 1.0
    scaled_loss = forward_backward(model_loss, step, scale, job, world)
    scaled_norm = gradient_norm(model_loss, args, world)
    # The step's one wait for the GPU.
    loss, norm = (torch.stack([scaled_loss, scaled_norm]) / scale).tolist()
    overflow = scale > 1 and not math.isfinite(norm)
    if not math.isfinite(loss) or not (math.isfinite(norm) or overflow):
        raise Stop(f"step {step} has loss {loss} and gradient norm {norm}. It was not applied, and "
                   "the checkpoints are as they were. Lower --lr, or avoid fp16.")
    lr = learning_rate(step, args)
    if not overflow:
        clip_gradients(gradients_of(model_loss), norm, scale, args.max_grad_norm)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
    optimizer.zero_grad()
    metrics = {"step": step, "loss": loss, "grad_norm": None if overflow else norm, "lr": lr}
    if world.dtype == torch.float16:
        metrics["loss_scale"] = scale
        adjust_loss_scale(progress, overflow)
    return metrics | {"step_s": time.perf_counter() - start}


def forward_backward(model_loss: Any, step: int, scale: float, job: Job, world: World) -> Tensor:
    """Accumulate the gradient of `scale` times the mean loss over all targets of the step."""
    batches, seed = batch_for_step(step, job.data, job.args, world), seed_for(job.args.seed, step)
    # One count for the step: a mean of means would overweight micro-batches with few targets.
    targets = sum(len(batch.targets) for batch in batches)
    # Gradients are averaged over the ranks, and we need their sum.
    share = scale / all_targets(targets, world) * world.data_size
    if isinstance(model_loss, Pipeline):
        total = model_loss(batches, share, seed_for(seed, world.rank))
    else:
        total = run_micro_batches(model_loss, batches, share, seed, job.args, world)
    dist.all_reduce(total)
    mark_time(world)
    return total / world.data_size


def all_targets(mine: int, world: World) -> int:
    readers = world.size // world.data_size  # of each row, who all count its targets
    return max(sum_over_ranks(mine, world) // readers, 1)


def run_micro_batches(
    model_loss: Any, batches: list[Batch], share: float, seed: int, args: Args, world: World
) -> Tensor:
    total = torch.zeros((), device=world.device)
    sums = HostGradients(model_loss) if args.cpu_offload else None
    for index, batch in enumerate(batches):
        place = index * world.size + world.rank  # among all micro-batches of the step
        torch.manual_seed(seed_for(seed, place))  # so dropout has no state to save
        # Between replicas: once a step, unless the sum must not wait on the GPU.
        model_loss.set_requires_all_reduce(batch is batches[-1] or args.cpu_offload)
        loss = model_loss(batch, share)
        with sums.backward(last=batch is batches[-1]) if sums else nullcontext():
            loss.backward()
        total += loss.detach()
    return total


class HostGradients:
    """Adds up a step's offloaded gradients on a thread, while the GPU runs the next forward pass.

    For a weight that has a gradient already, FSDP would stop the GPU to copy and add the new one.
    """

    def __init__(self, model_loss: nn.Module) -> None:
        self.weights = list(model_loss.parameters())
        self.sums: dict[nn.Parameter, Any] = {}
        self.thread = ThreadPoolExecutor(max_workers=1)
        self.adding = self.thread.submit(self.add, {})

    def add(self, gradients: dict[nn.Parameter, Any]) -> None:
        while gradients:
            weight, gradient = gradients.popitem()
            if self.sums.setdefault(weight, gradient) is not gradient:
                self.sums[weight].to_local().add_(gradient.to_local())

    @contextmanager
    def backward(self, last: bool) -> Iterator[None]:
        self.adding.result()  # so the host never holds a third set of gradients
        yield
        gradients = {weight: weight.grad for weight in self.weights if weight.grad is not None}
        for weight in gradients:
            weight.grad = None
        self.adding = self.thread.submit(self.add, gradients)
        if last:
            self.adding.result()
            for weight, total in self.sums.items():
                weight.grad = total


def gradients_of(model_loss: nn.Module) -> list[Any]:
    return [p.grad for p in model_loss.parameters() if p.grad is not None]


def gradient_norm(model_loss: nn.Module, args: Args, world: World) -> Tensor:
    gradients = gradients_of(model_loss)
    if isinstance(model_loss, Pipeline) and model_loss.last:  # the first stage counts a tied weight
        gradients = [g for g in gradients if all(g is not w.grad for w in model_loss.copies)]
    if world.rank % args.tp:  # the first rank counts what is not split, such as norms' weights
        gradients = [g for g in gradients if not g.placements[-1].is_replicate()]
    gradients = [g.to_local() for g in gradients]
    # A CPU goes by rows: its norm of a whole matrix is 0.1% low at 30M entries, and worse beyond.
    parts = [g.norm(dim=-1).double() if g.is_cpu else g for g in gradients]
    square = nn.utils.get_total_norm(parts) ** 2 / args.replicas
    dist.all_reduce(square)
    return square.sqrt().to(world.device)


def clip_gradients(gradients: list[Tensor], norm: float, scale: float, limit: float) -> None:
    """Clip and undo the loss scale in one pass over the gradients, or in none."""
    factor = (limit / norm if 0 < limit < norm else 1) / scale
    if factor != 1:
        torch._foreach_mul_(gradients, factor)


def adjust_loss_scale(progress: Progress, overflow: bool) -> None:
    progress.steps_since_overflow = 0 if overflow else progress.steps_since_overflow + 1
    if overflow:
        progress.loss_scale /= 2
    elif progress.steps_since_overflow % 2000 == 0:
        progress.loss_scale *= 2


@torch.no_grad()
def evaluate(model_loss: Any, job: Job, world: World) -> float:
    model_loss.eval()
    indices = np.arange(len(job.data.held_out))
    total, targets = torch.zeros((), dtype=torch.float64, device=world.device), 0
    batches = micro_batches(job.data.held_out, indices, job.args, world)
    piped = isinstance(model_loss, Pipeline)  # which takes a step's worth at a time
    while some := list(islice(batches, model_loss.micro_batches if piped else 1)):
        total += model_loss(some if piped else some[0], 1.0)
        targets += sum(len(batch.targets) for batch in some)
    model_loss.train()
    dist.all_reduce(total)
    return total.item() / all_targets(targets, world)


# ---- Slow, stuck and interrupted ranks ----


def note_signal(number: int, _: object) -> None:
    signals.append(number)
    signal.signal(number, signal.SIG_IGN)  # Python drops its handlers on exit: a repeat would kill


def mark_time(world: World) -> None:
    if world.device.type == "cuda":  # the host runs ahead, so the GPU must read the clock
        world.marks.append(torch.cuda.Event(enable_timing=True))
        world.marks[-1].record()
    else:
        world.marks.append(time.perf_counter())


def mark_end_of_backward(model_loss: nn.Module, world: World) -> None:
    def on_embedded(_: nn.Module, __: object, embedded: Tensor) -> None:
        if embedded.requires_grad:  # its gradient is the last one that the blocks produce
            embedded.register_hook(lambda _: mark_time(world))

    model = next(m.model for m in model_loss.modules() if isinstance(m, ModelLoss))
    model.get_input_embeddings().register_forward_hook(on_embedded)


def compare_notes(world: World) -> tuple[list[float], int]:
    """Every rank's time spent waiting in this step, and the signal, if any rank has had one."""
    mine, everyones = world.marks[-2:]  # when this rank's gradients were done, and when all were
    waited = everyones - mine if isinstance(mine, float) else mine.elapsed_time(everyones) / 1000
    notes = torch.zeros(2, world.size)
    notes[:, world.rank] = torch.tensor([world.waited + waited, max(signals, default=0)])
    dist.all_reduce(notes, group=world.hosts)
    world.waited, world.marks = 0.0, []
    waits, numbers = notes.tolist()
    return waits, int(max(numbers))


def start_watch(progress: Progress, args: Args, world: World) -> Callable[[], None]:
    """Until the returned function is called, a step that hangs is reported and then fails."""
    files = [args.out / "stuck" / f"{name}.txt" for name in world.names]
    over = threading.Event()

    def watch() -> None:
        step, ticks = -1, 0
        while not over.wait(args.timeout / 10):
            step, ticks = progress.step, ticks + 1 if step == progress.step else 0
            if ticks == 0:
                files[world.rank].unlink(missing_ok=True)
            elif ticks == 5:
                stack = traceback.format_stack(sys._current_frames()[main_thread])
                report = f"{world.names[world.rank]} is still in step {step}:\n{''.join(stack)}"
                print(report, file=sys.stderr, flush=True)
                files[0].parent.mkdir(exist_ok=True)
                files[world.rank].write_text(report)
            elif ticks == 7 and (silent := [file.stem for file in files if not file.exists()]):
                print(f"no sign of life in step {step} from {', '.join(silent)}", file=sys.stderr)

    def end() -> None:
        over.set()
        world.hosts.set_timeout(timedelta(days=1))

    main_thread = threading.get_ident()
    signal.signal(signal.SIGTERM, note_signal)  # until now there was nothing to save
    world.hosts.set_timeout(timedelta(seconds=args.timeout))
    threading.Thread(target=watch, daemon=True).start()
    return end


# ---- The run folder ----


def lock_run_folder(out: Path, cleanup: ExitStack) -> None:
    """The kernel drops the lock when the process ends, however it ends."""
    with explained(f"cannot use --out {out}", "Choose a folder that can be written and locked."):
        out.mkdir(parents=True, exist_ok=True)
        try:
            lock = cleanup.enter_context((out / ".lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Stop(f"another job is using --out {out}. Stop it, or change --out.") from None
    shutil.rmtree(out / SCRATCH, ignore_errors=True)  # what a killed job was writing


def run_identity(args: Args, data: Data) -> Record:
    model, folder = args.model, Path(args.model)
    if model != "tiny" and folder.is_dir():  # a folder may move, so it is known by its content
        weights = (
            [] if args.from_scratch else [*folder.glob("*.safetensors"), *folder.glob("*.bin")]
        )
        contents = [np.memmap(file, mode="r") for file in sorted(weights)]
        samples = b"".join(content[:: len(content) // 256 | 1].tobytes() for content in contents)
        model = f"{zlib.crc32((folder / 'config.json').read_bytes() + samples):08x}"
    return {
        "--model or --from-scratch": f"{model}, {'new' if args.from_scratch else 'trained'}",
        "--seed": args.seed,
        "--seq-len": args.seq_len,
        "--global-batch-size": args.global_batch_size,
        "--data, --tokenizer or --eval-fraction": summary(data.train),
    }


def summary(rows: datasets.Dataset) -> str:
    return f"{len(rows)} rows, checksum {zlib.crc32(rows.data['checksum'].to_numpy()):08x}"


def checkpoints_in(out: Path) -> list[Path]:
    found = [path for path in out.glob("checkpoints/step-*") if path.name[5:].isdigit()]
    return sorted(found, key=lambda path: int(path.name[5:]))


def check_resume(out: Path, identity: Record) -> None:
    if not (checkpoints := checkpoints_in(out)):
        if (out / "model").exists():
            raise Stop(f"{out} holds a model but no checkpoint to resume from, and a new run would "
                       "replace that model. Use another --out.")
        return
    with explained(f"{checkpoints[-1]} is damaged", "Move it away to resume from the one before."):
        saved = json.loads((checkpoints[-1] / "run.json").read_text())
    if saved["format"] > CHECKPOINT_FORMAT:
        raise Stop(f"{checkpoints[-1]} has format {saved['format']}. Use a newer train_llm.py.")
    for flag, value in identity.items():
        if (before := saved["identity"][flag]) != value:
            raise Stop(f"the run in {out} began with another {flag} ({before}; now {value}). "
                       "Go back to it, or start a new run with another --out.")


def weights_of(model: Model) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name only."""
    weights = model.state_dict()
    first_names = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tensor for name, tensor in weights.items() if name in first_names}


def own_weights(model: Model) -> dict[str, Tensor]:
    """The weights of other ranks' stages stay on the meta device."""
    return {name: tensor for name, tensor in weights_of(model).items() if not tensor.is_meta}


def training_state(model: Model, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """The live tensors under the model's own names, which every chapter shares."""
    state = {f"model.{name}": tensor for name, tensor in own_weights(model).items()}
    for name, p in model.named_parameters():
        state |= {f"optimizer.{name}.{key}": t for key, t in optimizer.state.get(p, {}).items()}
    return state


def save_checkpoint(state: dict[str, Tensor], progress: Progress, job: Job, world: World) -> None:
    with explained(f"cannot save step {progress.step}", DISK_FIX):
        # Copying ahead uses a CUDA stream, which on a new thread would be one of GPU 0.
        writer = dcp.FileSystemWriter(job.args.out / SCRATCH, per_thread_copy_ahead=0)
        dcp.save(state, storage_writer=writer, process_group=world.hosts)
    on_rank_0(world, commit_checkpoint, progress, job)


@explained("cannot finish a checkpoint", DISK_FIX)
def commit_checkpoint(progress: Progress, job: Job) -> None:
    out = job.args.out
    run = {"format": CHECKPOINT_FORMAT, "progress": asdict(progress), "identity": job.identity,
           "settings": vars(job.args)}
    (out / SCRATCH / "run.json").write_text(json.dumps(run, indent=2, default=str))
    flush_to_disk(out / "metrics.jsonl")
    publish(out / "checkpoints" / f"step-{progress.step:06d}", out)
    for old in checkpoints_in(out)[: -job.args.keep]:
        discard(old, out)
    log.info("saved step %d", progress.step)


class BackgroundSaver:
    """Copies the state to host memory, then writes the copy while training goes on."""

    def __init__(self, job: Job, world: World, cleanup: ExitStack) -> None:
        # Collectives pair up by their order, so two threads can never share a group.
        hosts = dist.new_group(backend="gloo", timeout=timedelta(seconds=job.args.timeout))
        self.job, self.world = job, replace(world, hosts=hosts)
        # Not its public wrapper, DefaultStager, which in torch 2.11 works only once.
        self.stager = StateDictStager(pin_memory=world.device.type == "cuda")
        self.thread = cleanup.enter_context(ThreadPoolExecutor(max_workers=1))
        self.writing: Future[None] | None = None

    def start(self, state: dict[str, Tensor], progress: Progress) -> None:
        if self.job.args.cpu_offload:  # the host has no room for a copy, so training waits
            return save_checkpoint(state, progress, self.job, self.world)
        self.finish()  # the next copy goes into the same memory
        self.writing = self.thread.submit(
            save_checkpoint, self.stager.stage(state), replace(progress), self.job, self.world
        )

    def finish(self) -> None:
        if self.writing:
            self.writing.result()

    def report_failure(self) -> None:
        if self.writing and self.writing.done():
            self.finish()


def load_checkpoint(state: dict[str, Tensor], out: Path) -> Progress:
    if not (checkpoints := checkpoints_in(out)):
        return Progress()
    with explained(f"{checkpoints[-1]} is damaged", "Move it away to resume from the one before."):
        dcp.load(state, checkpoint_id=checkpoints[-1])
    return Progress(**json.loads((checkpoints[-1] / "run.json").read_text())["progress"])


def export_model(job: Job, world: World) -> None:
    """Turn the last checkpoint into safetensors: a file for each block, the ranks in turn."""
    out, model = job.args.out, skeleton(job.model.config)
    model.tie_weights()
    empty = weights_of(model.to(job.export_dtype))
    parts = list(dict.fromkeys(map(part_of, empty)))
    files = [f"model-{n + 1:05d}-of-{len(parts):05d}.safetensors" for n in range(len(parts))]
    file_of = {name: files[parts.index(part_of(name))] for name in empty}

    @explained(f"cannot write {out / 'model'}", DISK_FIX)
    def write_weights() -> None:
        (out / SCRATCH).mkdir(exist_ok=True)
        for file in files[world.rank :: world.size]:
            part = {name: torch.empty_like(weight, device="cpu")
                    for name, weight in empty.items() if file_of[name] == file}
            dcp.load({"model": part}, checkpoint_id=checkpoints_in(out)[-1], no_dist=True)
            save_file(part, out / SCRATCH / file, metadata={"format": "pt"})

    @explained(f"cannot write {out / 'model'}", DISK_FIX)
    def write_the_rest() -> None:
        index = {"metadata": {"total_size": sum(weight.nbytes for weight in empty.values())},
                 "weight_map": file_of}
        (out / SCRATCH / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        model.config.update({"dtype": job.export_dtype, "architectures": [type(model).__name__]})
        for piece in (model.config, job.model.generation_config, job.tokenizer):
            piece.save_pretrained(out / SCRATCH)
        publish(out / "model", out)

    together(world, write_weights)
    on_rank_0(world, write_the_rest)
    log.info("wrote %s", out / "model")


def publish(target: Path, out: Path) -> None:
    """Rename the scratch folder to `target`. A kill at any moment leaves it whole or absent."""
    flush_to_disk(*(out / SCRATCH).iterdir(), out / SCRATCH)
    target.parent.mkdir(exist_ok=True)
    discard(target, out)
    (out / SCRATCH).rename(target)
    flush_to_disk(target.parent, out)


def discard(folder: Path, out: Path) -> None:
    shutil.rmtree(out / ".deleting", ignore_errors=True)
    if folder.exists():
        shutil.rmtree(folder.rename(out / ".deleting"))


def flush_to_disk(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


# ---- Logs ----


def open_logs(
    job: Job, world: World, done: int, last: int, cleanup: ExitStack
) -> Callable[[Record], None]:
    """Return the function that records a step: in metrics.jsonl, as text and in the tracker."""
    args, terminal = job.args, sys.stderr.isatty()
    track = start_tracker(args, done, cleanup)
    bar = cleanup.enter_context(tqdm(total=last, initial=done, unit="step", disable=not terminal))
    console = logging.StreamHandler(DummyTqdmFile(sys.stderr) if terminal else sys.stdout)
    console.setLevel(logging.INFO if terminal else logging.DEBUG)
    for handler in (console, logging.FileHandler(args.out / "train.log")):
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%m-%d %H:%M:%S"))
        log.addHandler(handler)
    log.setLevel(logging.DEBUG)
    log.propagate = False
    log.info("%s: %s parameters, %s on %s", args.model, f"{job.model.num_parameters():,}",
             args.precision, f"{world.size} {world.device.type} ranks")
    log.info("\n".join(["this log is written by rank 0. The ranks are:", *world.names]))
    log.info("%d rows of %d tokens, %d held out; at step %d of %d", len(job.data.train),
             args.seq_len, len(job.data.held_out), done, args.max_steps)
    truncate_metrics(args.out / "metrics.jsonl", done)
    speed = speedometer(job, world)

    @explained(f"cannot write to {args.out}", DISK_FIX)
    def log_metrics(metrics: Record) -> None:
        metrics |= speed(metrics["step_s"])
        with (args.out / "metrics.jsonl").open("a") as file:
            print(json.dumps(metrics), file=file)
        values = {key: v for key, v in metrics.items() if key != "step" and v is not None}
        track(values, metrics["step"])
        line = "  ".join(f"{key} {value:.5g}" for key, value in values.items())
        level = logging.INFO if "eval_loss" in metrics else logging.DEBUG
        log.log(level, "step %d  %s", metrics["step"], line)
        bar.set_postfix(
            loss=metrics["loss"], tokens_per_s=int(values["tokens_per_s"]), refresh=False
        )
        bar.update()

    return log_metrics


def truncate_metrics(path: Path, done: int) -> None:
    """Drop the steps after the checkpoint, which are about to run again."""
    path.touch()
    with path.open("r+b") as file:
        whole = (line for line in file if line.endswith(b"\n"))
        file.truncate(sum(map(len, takewhile(lambda x: json.loads(x)["step"] <= done, whole))))


def speedometer(job: Job, world: World) -> Callable[[float], Record]:
    model, args, config = job.model, job.args, job.model.config.get_text_config()
    on_gpu = world.device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()  # which so far is check_family's
    name = torch.cuda.get_device_name() if on_gpu and world.dtype != torch.float32 else ""
    peak = next((tflops * 1e12 for gpu, tflops in PEAK_TFLOPS.items() if gpu in name), None)
    layers = len(blocks_of(model))
    flops = flops_per_token(multiplied_weights(model), layers, config.hidden_size, args.seq_len)

    def speed(seconds: float) -> Record:
        tokens_per_s = args.global_batch_size * args.seq_len / seconds
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        host *= 1 if sys.platform == "darwin" else 1024
        return {
            "tokens_per_s": tokens_per_s,
            "mfu": peak and tokens_per_s * flops / (peak * world.size),
            "peak_memory_gb": (torch.cuda.max_memory_allocated() if on_gpu else host) / 1e9,
        }

    return speed


def multiplied_weights(model: Model) -> float:
    """Those that one token meets: not the embedding's, and only its own experts'."""
    weights = float(model.get_output_embeddings().weight.numel())
    experts = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
    for key, p in chain.from_iterable(block.named_parameters() for block in blocks_of(model)):
        weights += p.numel() * (experts / len(p) if "experts" in key and p.ndim == 3 else 1)
    return weights


def flops_per_token(weights: float, layers: int, hidden: int, length: int) -> float:
    """Six for each weight, forward and backward, plus attention (PaLM, appendix B)."""
    return 6 * weights + 12 * layers * hidden * length


def start_tracker(args: Args, done: int, cleanup: ExitStack) -> Callable[[Record, int], object]:
    if args.log_with == "tensorboard":
        from torch.utils.tensorboard import SummaryWriter

        writer = cleanup.enter_context(SummaryWriter(args.out / "tensorboard", purge_step=done + 1))
        return lambda values, step: [writer.add_scalar(k, v, step) for k, v in values.items()]
    if args.log_with == "wandb":
        import wandb

        with explained("cannot start wandb", "Run `wandb login`, or set WANDB_MODE=offline."):
            run = wandb.init(dir=args.out, group=args.out.resolve().name, config=vars(args))
        cleanup.callback(run.finish)
        return lambda values, step: run.log(values, step=step)
    return lambda values, step: None


def start_profiler(args: Args, cleanup: ExitStack) -> torch.profiler.profile:
    """Trace the third to fifth steps: the first ones compile and allocate."""
    trace = args.out / "trace.json"
    profiler = torch.profiler.profile(
        schedule=torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1),
        on_trace_ready=lambda finished: finished.export_chrome_trace(str(trace)),
    )
    return cleanup.enter_context(profiler)


if __name__ == "__main__":
    main()
