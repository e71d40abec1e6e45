"""Run a command on null GPUs, which compute nothing, and print the peak memory of each rank.

    .venv-null-gpu/bin/python tests/system/null_gpu/run.py --gpus 2 --memory-gb 24 --sm 89 -- \\
        torchrun --standalone --nproc-per-node 2 04-fsdp/train_llm.py --out /tmp/null-run

Its losses and weights mean nothing, so give it a run directory of its own. See CONTRIBUTING.md.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from device import ARCHITECTURES, HEADERS, SUPPORTED, Machine
from logs import read_logs


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--gpus", type=int, default=1, help="GPUs in the machine (default: 1)")
    add("--memory-gb", type=float, default=80, help="of each, in 10^9 bytes (default: 80)")
    add("--sm", type=int, choices=ARCHITECTURES, default=90, help="architecture (default: 90)")
    add("--packed-rows", action="store_true", help="make transformers' own check find packed rows")
    add("--hollow-host", action="store_true", help="leave large host tensors unwritten, too")
    add("--logs", type=Path, help="a new directory to keep each process's log in")
    add("command", nargs="+", help="what to run, after --")
    args = parser.parse_args()
    if not SUPPORTED:
        parser.error("the null GPU needs Linux on x86-64")
    if sys.prefix == sys.base_prefix or not all(directory.exists() for directory in HEADERS):
        parser.error("this needs a CUDA build of torch. Run `make null-gpu`, and use its Python.")
    if not 1 <= args.gpus <= 64 or not 0 < args.memory_gb <= 10_000:
        parser.error("use --gpus from 1 to 64, and --memory-gb above 0 and up to 10000")
    if args.logs and args.logs.exists():
        parser.error(f"--logs {args.logs} exists already. Name a new directory.")

    machine = Machine(args.gpus, args.memory_gb, args.sm, args.packed_rows, args.hollow_host)
    with tempfile.TemporaryDirectory() as temporary_directory:
        logs = args.logs or Path(temporary_directory)
        environment = os.environ | machine.create_environment(logs)
        if not shutil.which(args.command[0], path=environment["PATH"]):
            parser.error(f"there is no command {args.command[0]}")
        logs.mkdir(parents=True, exist_ok=True)
        command = subprocess.Popen(args.command, env=environment)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends Ctrl-C to the command too
        signal.signal(signal.SIGTERM, lambda *_: command.terminate())
        status = command.wait()
        for rank in read_logs(logs):
            print(
                f"null GPU, rank {rank.index}: peak {rank.get_peak('allocated') / 1e9:.3f} GB "
                f"allocated, {rank.get_peak('reserved') / 1e9:.3f} GB reserved",
                file=sys.stderr,
            )
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
