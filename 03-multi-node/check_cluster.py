"""Check a cluster before paying for a run: GPUs, versions, names, storage, network and compute.

Launch it as you would launch training, with SCRIPT=check_cluster.py. Given the run's flags, it also
checks host memory and disk space, and whether a save fits in GRACE. The launcher exits with status
1 if there is a problem.
"""

import argparse
import ipaddress
import json
import math
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

HOST = socket.gethostname()
MIN_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA, from NVIDIA's release notes
CUDA_12_WHEEL = "torch 2.14's cu126 wheel, under Python 3.14"  # Later releases need CUDA 13.
PROBLEM_STATUS = 2  # As after train_llm.py's `error:` line, launch.sh then does not restart.
WRITE_CHUNK_BYTES = 2**24
MAX_WRITE_BYTES = 2**32  # for each rank
MAX_WRITE_SECONDS = 10
# The flags of train_llm.py that decide how much memory and disk a run needs, with their defaults.
RUN_DEFAULTS = {"model": "tiny", "revision": "", "precision": "bf16", "keep": 2, "save_every": 500}
RUN_DEFAULTS |= {"max_steps": 0, "global_batch_size": 16, "lora_rank": 0}
LAUNCH_DEFAULTS = {"stop_at_step": 0, "micro_batch_size": 1, "tp": 1, "replicas": 1, "timeout": 120}

type Problems = Iterator[str]


def print_once(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def gather_with_hosts(value: Any) -> list[tuple[str, Any]]:
    """Return each rank's host and value, in rank order."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, (HOST, value))
    return values


def format_gb(byte_count: float) -> str:
    return f"{byte_count / 1e9:,.1f} GB"


# ---- GPUs, versions and names


def diagnose_driver() -> str | None:
    """Return why torch sees no GPU, unless the host has none or the user has asked for the CPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if not shutil.which("nvidia-smi"):
        gpu_count = torch.cuda.device_count()  # It counts GPUs even if the driver is too old.
        return f"{HOST} has GPUs that torch cannot use. Check its driver." if gpu_count else None
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    result = subprocess.run(query, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    driver = result.stdout.strip().partition("\n")[0]
    if driver == "No devices were found":
        return None
    if result.returncode or not driver[:1].isdigit():
        return f"nvidia-smi fails on {HOST}: {driver.rstrip('.')}. Fix the driver, or reboot."
    release = int(driver.split(".")[0])
    problem = f"{HOST} has NVIDIA driver {driver}, and torch {torch.__version__} sees no GPU"
    if release < MIN_DRIVER[12]:
        return f"{problem}. Update the driver to {MIN_DRIVER[13]} or later."
    wheel = CUDA_12_WHEEL if release < MIN_DRIVER[13] else "torch's default wheel"
    if torch.version.cuda is None:
        return f"{problem}: it was built without CUDA. Install {wheel}."
    required_release = MIN_DRIVER.get(int(torch.version.cuda.split(".")[0]), 0)
    if release < required_release:
        return (
            f"{problem}: it was built for CUDA {torch.version.cuda}, which needs driver "
            f"{required_release}. Update the driver, or install {wheel}."
        )
    return f"{problem}, although the driver is new enough. torch's warning on that host says why."


def diagnose_gpu(index: int) -> str | None:
    """Return why a GPU that torch sees cannot run a kernel."""
    if index >= torch.cuda.device_count():
        return f"{HOST} has more ranks than its {torch.cuda.device_count()} GPUs. Lower RANKS."
    major, minor = torch.cuda.get_device_capability(index)
    try:
        torch.cuda.set_device(index)
        torch.ones(8, device="cuda").sum().item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            return f"GPU {index} of {HOST} fails: {str(error).splitlines()[0]}"
        wheel = CUDA_12_WHEEL if (major, minor) < (7, 5) else "torch's default wheel"
        return (
            f"{HOST} has a {torch.cuda.get_device_name(index)} (sm_{major}{minor}), for which "
            f"torch {torch.__version__} has no kernels. Install {wheel}."
        )
    return None


def check_gpus() -> Problems:
    has_gpu = torch.cuda.is_available()
    problem = diagnose_gpu(int(os.environ["LOCAL_RANK"])) if has_gpu else diagnose_driver()
    ranks = gather_with_hosts((has_gpu, problem))
    gpu_count = sum(has_gpu for _, (has_gpu, _) in ranks)
    print_once(f"GPUs: {gpu_count} of {len(ranks)} ranks have one")
    for host, (has_gpu, problem) in dict.fromkeys(ranks):
        if problem:
            yield problem
        elif gpu_count and not has_gpu:
            yield f"{host} has no GPU, unlike other hosts. Run nvidia-smi there."


def check_versions(device: torch.device) -> Problems:
    versions = [f"python {platform.python_version()}"]
    for package in ("torch", "transformers", "datasets", "tokenizers"):
        distribution = next(iter(metadata.distributions(name=package)), None)
        versions.append(f"{package} {distribution.version if distribution else 'missing'}")
    if device.type == "cuda":
        versions += [f"NCCL {torch.cuda.nccl.version()}", torch.cuda.get_device_name()]
    versions_by_host = dict(gather_with_hosts(versions))
    expected = Counter(map(tuple, versions_by_host.values())).most_common(1)[0][0]
    for host, versions in versions_by_host.items():
        print_once(f"{host}: {', '.join(versions)}")
        if outliers := [v for v in versions if v not in expected or v.endswith("missing")]:
            yield f"{host} has {', '.join(outliers)}. Install the same packages on every host."


def check_host_names() -> Problems:
    hosts = dict(gather_with_hosts(None))
    problems = []
    for host in hosts if len(hosts) > 1 else ():
        try:
            address = str(socket.getaddrinfo(host, None)[0][4][0])
        except OSError:
            problems.append(f"{HOST} cannot resolve {host}. Add it to DNS or /etc/hosts.")
            continue
        is_overridden = host == HOST and "GLOO_SOCKET_IFNAME" in os.environ
        if ipaddress.ip_address(address).is_loopback and not is_overridden:
            problems.append(f"{HOST} resolves {host} to {address}. Fix its /etc/hosts.")
    print_once(f"names: {len(hosts)} host(s) looked up from each")
    yield from dict.fromkeys(line for _, lines in gather_with_hosts(problems) for line in lines)


# ---- Network and compute


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    durations = []
    for _ in range(12):
        start_time = time.perf_counter()
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return median(durations[2:])


def check_network(device: torch.device, timeout: timedelta) -> Problems:
    size = dist.get_world_size()
    has_gpu = device.type == "cuda"
    group: Any = dist.new_group(backend="nccl" if has_gpu else "gloo", timeout=timeout)
    total = torch.tensor(dist.get_rank() + 1, device=device)
    dist.all_reduce(total, group=group)
    for host, value in gather_with_hosts(total.item()):
        if value != size * (size + 1) // 2:
            yield f"an all-reduce gave {host} a wrong sum."
    data = torch.zeros(2**28 if has_gpu else 2**22, device=device)
    seconds = measure_seconds(lambda: dist.all_reduce(data, group=group), device)
    dist.destroy_process_group(group)
    # In a ring each rank sends 2 (n - 1) / n times the data. This compares with a link's bandwidth.
    bandwidth = 2 * (size - 1) / size * data.nbytes / seconds / 1e9
    print_once(f"all-reduce of {data.nbytes / 1e6:.0f} MB: {bandwidth:.2f} GB/s bus bandwidth")


def check_compute(device: torch.device, tolerance: float) -> Problems:
    size, dtype = (8192, torch.float16) if device.type == "cuda" else (1024, torch.float32)
    matrix = torch.randn(size, size, dtype=dtype, device=device)
    dist.barrier()
    seconds = measure_seconds(lambda: matrix @ matrix, device)
    tflops_by_rank = gather_with_hosts(2 * size**3 / seconds / 1e12)
    median_tflops = median(tflops for _, tflops in tflops_by_rank)
    for rank, (host, tflops) in enumerate(tflops_by_rank):
        print_once(f"rank {rank} on {host}: {tflops:.3g} TFLOP/s")
        if (slowdown := 1 - tflops / median_tflops) > tolerance:
            yield f"rank {rank} on {host} is {slowdown:.0%} slower than the median rank."


# ---- What the run needs


@dataclass
class RunSize:
    """The bytes and saves that a run needs. All are 0 without a --model."""

    rank_memory_bytes: int = 0
    checkpoint_bytes: int = 0
    export_bytes: int = 0
    new_checkpoint_count: int = 0  # The most that exist at once, beyond those that exist now.


def list_checkpoints(out: Path) -> list[Path]:
    paths = [path for path in out.glob("checkpoints/step-*") if path.name[5:].isdigit()]
    return sorted(paths, key=lambda path: int(path.name[5:]))


def count_saves(args: argparse.Namespace) -> float:
    """Return how many saves remain. Without --max-steps, the data decides, so assume many."""
    last_step = min(args.max_steps or math.inf, args.stop_at_step or math.inf)
    step = max((int(path.name[5:]) for path in list_checkpoints(args.out)), default=0)
    if args.eval_only or last_step <= step:
        return 0
    if not args.save_every:
        return 1
    if last_step == math.inf:
        return math.inf
    return math.ceil(last_step / args.save_every) - step // args.save_every


def estimate_state_bytes(weight_sizes: list[int], args: argparse.Namespace) -> int:
    """Return the host memory of one rank's share of the training state."""
    world_size = dist.get_world_size()
    shard_sizes = [4 * math.ceil(size * args.replicas / world_size) for size in weight_sizes]
    if not args.cpu_offload:  # Each save but the last stages the weights and AdamW's two moments.
        return 3 * sum(shard_sizes) if count_saves(args) > 1 else 0
    pinned_bytes = sum(2 ** (size - 1).bit_length() for size in shard_sizes)  # torch rounds up.
    is_accumulating = args.global_batch_size * args.tp > args.micro_batch_size * world_size
    gradient_set_count = 2 if is_accumulating else 1
    return (1 + gradient_set_count) * pinned_bytes + 2 * sum(shard_sizes)


def estimate_run_size(args: argparse.Namespace) -> RunSize:
    import transformers

    options = {"trust_remote_code": False}
    config = transformers.AutoConfig.from_pretrained(args.model, revision=args.revision, **options)
    auto_class = transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        auto_class = transformers.AutoModelForCausalLM
    stored_dtype = config.dtype or torch.float32
    with torch.device("meta"):
        model = auto_class.from_config(config, **options)
    weight_sizes = {name: weight.numel() for name, weight in model.named_parameters()}
    block_sizes: dict[str, int] = defaultdict(int)
    for name, size in weight_sizes.items():
        block_sizes[re.sub(r"(\.\d+)\..*", r"\1", name)] += size
    trained_sizes = [] if args.lora_rank else list(weight_sizes.values())  # Adapters are small.
    export_itemsize = 4 if args.precision == "fp32" else stored_dtype.itemsize
    if args.precision == "fp16" and stored_dtype == torch.bfloat16:
        export_itemsize = 4
    # The oldest checkpoint is deleted only after a new one is complete.
    free_slot_count = max(args.keep + 1 - len(list_checkpoints(args.out)), 1)
    export_memory_bytes = 2 * 4 * max(block_sizes.values())  # The export holds two blocks in fp32.
    return RunSize(
        rank_memory_bytes=estimate_state_bytes(trained_sizes, args) + export_memory_bytes,
        checkpoint_bytes=12 * sum(trained_sizes),
        export_bytes=0 if args.eval_only else export_itemsize * sum(weight_sizes.values()),
        new_checkpoint_count=int(min(count_saves(args), free_slot_count)),
    )


def share_run_size(args: argparse.Namespace) -> tuple[RunSize, list[str]]:
    """Return rank 0's estimate, and its problem if it cannot read the model's config."""
    run_size = RunSize()
    problems = []
    if dist.get_rank() == 0 and args.model != "tiny":
        try:
            run_size = estimate_run_size(args)
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            problems.append(f"cannot read the config of --model {args.model}: {cause}")
    return gather_with_hosts((run_size, problems))[0][1]


# ---- Host memory


def read_memory_limit(membership: str, root: Path) -> float:
    """Return the lowest limit of this process's cgroup and its parents, under cgroup v1 or v2."""
    limits = [math.inf]
    for controller, name in re.findall(r"^\d+:(|memory):/(.*)$", membership, re.M):
        file_name = "memory.limit_in_bytes" if controller else "memory.max"
        for group in (Path(name), *Path(name).parents):
            with suppress(OSError, ValueError):  # The file may be absent, or say "max".
                limits.append(int((root / controller / group / file_name).read_text()))
    return min(limits)


def check_host_memory(run_size: RunSize) -> Problems:
    available_bytes: float = psutil.virtual_memory().available
    with suppress(FileNotFoundError):  # Slurm and containers limit a job through its cgroup.
        limit = read_memory_limit(Path("/proc/self/cgroup").read_text(), Path("/sys/fs/cgroup"))
        available_bytes = min(available_bytes, limit)
    ranks = gather_with_hosts(available_bytes)
    rank_counts = Counter(host for host, _ in ranks)
    for host, available_bytes in dict(ranks).items():
        required_bytes = rank_counts[host] * run_size.rank_memory_bytes
        usage = f"{format_gb(required_bytes)} of host memory, of {format_gb(available_bytes)}"
        print_once(f"{host}: the run needs {usage} available")
        if required_bytes > available_bytes:
            yield f"{host} would need {usage}. Use more nodes, or raise the job's memory limit."


# ---- Storage


def read_free_quota(out: Path) -> float:
    """Return the bytes below the user's hard quota, if `lfs` (Lustre) or `quota` reports one."""
    directory = out.resolve()
    mount_point = next(path for path in (directory, *directory.parents) if path.is_mount())
    free_bytes = [math.inf]
    for command in (["lfs", "quota", "-q", "-u", str(os.getuid())], ["quota", "-v", "-w", "-f"]):
        with suppress(OSError, subprocess.TimeoutExpired):
            output = subprocess.run([*command, mount_point], capture_output=True, timeout=20).stdout
            # The columns are the file system, and its usage, soft limit and hard limit in KiB.
            for used, limit in re.findall(rb"^ *\S+\s+(\d+)\*? +\d+ +([1-9]\d*)", output, re.M):
                free_bytes.append(1024 * max(int(limit) - int(used), 0))
    return min(free_bytes)


def measure_free_disk_bytes(out: Path) -> float:
    """The files of an interrupted save count as free, because train_llm.py deletes them first."""
    directories = [out / name for name in (".writing", ".deleting", "model/.writing")]
    stale_bytes = sum(path.stat().st_size for each in directories for path in each.rglob("*"))
    return min(shutil.disk_usage(out).free, read_free_quota(out)) + stale_bytes


def check_disk_space(out: Path, run_size: RunSize) -> Problems:
    free_bytes = gather_with_hosts(dist.get_rank() == 0 and measure_free_disk_bytes(out))[0][1]
    count = run_size.new_checkpoint_count
    required_bytes = count * run_size.checkpoint_bytes + run_size.export_bytes
    print_once(f"disk: the run needs {format_gb(required_bytes)}, of {format_gb(free_bytes)} free")
    if required_bytes > free_bytes:
        yield (
            f"{count} checkpoint(s) of {format_gb(run_size.checkpoint_bytes)} and the export need "
            f"{format_gb(required_bytes)} in {out}, where the disk or its quota has "
            f"{format_gb(free_bytes)} free. Free some space, or lower --keep."
        )


def write_test_file(path: Path, max_bytes: float) -> int:
    """Write incompressible data through to the storage, and return the number of bytes."""
    chunk = os.urandom(WRITE_CHUNK_BYTES)
    deadline = time.monotonic() + MAX_WRITE_SECONDS
    with path.open("wb") as file:
        while file.tell() < max_bytes and time.monotonic() < deadline:
            file.write(chunk)
            if file.tell() % (16 * WRITE_CHUNK_BYTES) == 0:  # Or the page cache would take it all.
                os.fsync(file.fileno())
        os.fsync(file.fileno())
        return file.tell()


def check_save_time(directory: Path, run_size: RunSize) -> Problems:
    """All ranks write at the same time, as in a save, and at most one checkpoint's bytes."""
    share_bytes = (run_size.checkpoint_bytes or 2**30) / dist.get_world_size()
    dist.barrier()
    start_time = time.perf_counter()
    try:
        path = directory / f"rank-{dist.get_rank()}"
        result = write_test_file(path, min(share_bytes, MAX_WRITE_BYTES)), ""
    except OSError as error:
        result = 0, f"{HOST} cannot write to {directory.parent}: {error.strerror}."
    results = [value for _, value in gather_with_hosts(result)]
    seconds = gather_with_hosts(time.perf_counter() - start_time)[0][1]
    if errors := [error for _, error in results if error]:
        yield from dict.fromkeys(errors)
        return
    bytes_per_second = sum(byte_count for byte_count, _ in results) / seconds
    print_once(f"storage: all ranks together write {bytes_per_second / 1e9:.3g} GB/s")
    if not run_size.checkpoint_bytes:
        return
    save_seconds = math.ceil(run_size.checkpoint_bytes / bytes_per_second)
    grace_seconds = int(os.environ.get("GRACE") or 120)
    estimate = f"a save of {format_gb(run_size.checkpoint_bytes)} takes about {save_seconds} s"
    print_once(f"{estimate}, and GRACE is {grace_seconds} s")
    if save_seconds > grace_seconds:
        yield (
            f"{estimate}, so a pause would lose it after GRACE={grace_seconds} s. Use faster "
            f"storage, or set GRACE to a step's seconds plus {2 * save_seconds}, for two saves."
        )


def create_test_directory(out: Path, cleanup: ExitStack) -> tuple[Path, list[str]]:
    """Return a directory that rank 0 has created in `out`, and the problems of using it."""
    name = error = ""
    if dist.get_rank() == 0:
        try:
            out.mkdir(parents=True, exist_ok=True)
            directory = tempfile.TemporaryDirectory(prefix=".check-", dir=out)
            name = Path(cleanup.enter_context(directory)).name
        except OSError as cause:
            error = f"{HOST} cannot write to {out}: {cause}"
    name, error = gather_with_hosts((name, error))[0][1]
    if error:
        return out, [error]
    ranks = gather_with_hosts(os.access(out / name, os.W_OK))
    sharing_count = sum(is_shared for _, is_shared in ranks)
    print_once(f"storage: {sharing_count} of {len(ranks)} ranks share {out}")
    hosts = dict.fromkeys(host for host, is_shared in ranks if not is_shared)
    remedy = "Put --out on shared storage."
    return out / name, [f"{host} does not share {out} with rank 0. {remedy}" for host in hosts]


# ---- All checks


def report_problems(problems: Problems | list[str], is_fatal: bool = True) -> int:
    """Print each problem as it is found, and return the number of fatal ones."""
    count = 0
    for problem in problems:
        print_once(f"{'PROBLEM' if is_fatal else 'warning'}: {problem}")
        count += is_fatal
    return count


def run_storage_checks(args: argparse.Namespace, run_size: RunSize) -> int:
    with ExitStack() as cleanup:
        directory, problems = create_test_directory(args.out, cleanup)
        if count := report_problems(problems or check_disk_space(args.out, run_size)):
            return count
        # A measurement is noisy, so it must not end a run that is restarted or requeued.
        is_fatal = not (args.train and (list_checkpoints(args.out) or args.eval_only))
        return report_problems(check_save_time(directory, run_size), is_fatal)


def run_checks(args: argparse.Namespace) -> int:
    """Return the number of problems, which is the same on all ranks."""
    timeout = timedelta(seconds=args.timeout)
    dist.init_process_group("gloo", timeout=timeout)  # This works even where NCCL does not.
    count = gpu_problem_count = report_problems(check_gpus())
    device = torch.device("cpu")
    if torch.cuda.is_available() and not gpu_problem_count:
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    count += report_problems(check_versions(device))
    count += report_problems(check_host_names(), is_fatal=not args.train)
    run_size, problems = share_run_size(args)
    count += report_problems(problems)
    if run_size.rank_memory_bytes:
        count += report_problems(check_host_memory(run_size))
    count += run_storage_checks(args, run_size)
    if gpu_problem_count:
        print_once("The network and the compute are not measured until every GPU works.")
    else:
        count += report_problems(check_network(device, timeout))
        count += report_problems(check_compute(device, args.tolerance), is_fatal=not args.train)
    print_once(f"{count} problem(s) found")
    if count and args.train:
        print_once("error: training was not started. Fix each PROBLEM above, or set CHECK=0.")
    dist.barrier()
    dist.destroy_process_group()
    return count


def parse_arguments() -> tuple[argparse.Namespace, list[str]]:
    """Return all that the checks need, and the flags that are train_llm.py's."""
    epilog = "All other flags are train_llm.py's. For chapter 03, add --replicas WORLD_SIZE."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog, allow_abbrev=False)
    add = parser.add_argument
    add("--tolerance", type=float, default=0.15, help="how far a rank may be below the median")
    add("--train", type=Path, metavar="SCRIPT", help="if there is no problem, go on to run this")
    args, training_flags = parser.parse_known_args()

    run_name = args.train.resolve().parent.name if args.train else ""
    add("--out", type=Path, default=Path("runs", run_name))
    add("--cpu-offload", action=argparse.BooleanOptionalAction)
    add("--eval-only", action=argparse.BooleanOptionalAction)
    add("--epochs", type=float)
    for name, default in (RUN_DEFAULTS | LAUNCH_DEFAULTS).items():
        add(f"--{name.replace('_', '-')}", type=type(default), default=default)
    args = parser.parse_known_args()[0]
    # A resumed run keeps its settings. train_llm.py reports a run.json that is corrupt.
    with suppress(IndexError, OSError, ValueError, KeyError):
        saved = json.loads((list_checkpoints(args.out)[-1] / "run.json").read_bytes())["settings"]
        saved |= {"max_steps": 0} if args.epochs else {}
        parser.set_defaults(**{name: saved[name] for name in RUN_DEFAULTS if name in saved})
    args = parser.parse_known_args()[0]
    args.revision = args.revision or None
    return args, training_flags


def start_training(script: Path, flags: list[str]) -> None:
    """Replace this rank with the script's, which binds the same port and uses the same GPU."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            os.set_inheritable(descriptor, descriptor <= 2)
    os.execv(sys.executable, [sys.executable, "-u", str(script), *flags])


@record
def main() -> None:
    args, training_flags = parse_arguments()
    if "RANK" not in os.environ:
        sys.exit("error: start this with a launcher, as in SCRIPT=check_cluster.py ./launch.sh")
    if run_checks(args):
        sys.exit(PROBLEM_STATUS)
    if args.train:
        start_training(args.train, training_flags)


if __name__ == "__main__":
    main()
