"""Run a script as `python3 SCRIPT [flags]` does, after checking that torch can use the GPUs.

    launch.py SCRIPT [flags]   With --help, this imports no library, and so answers at once.
    launch.py --count-gpus     Print the number of visible GPUs, without importing torch.

Each chapter has the same copy of this file, and its launch.sh calls it.
"""

import ast
import atexit
import builtins
import ctypes
import gc
import os
import re
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

NO_DEVICE_STATUSES = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE
GPU_REMEDY = (
    "Update the driver or torch. For a driver older than 580 or a V100, install torch 2.14's cu126 "
    "wheel, under Python 3.14. To train on the CPU, set CUDA_VISIBLE_DEVICES to an empty string."
)


def count_gpus() -> int:
    """Ask NVIDIA's driver. If it fails, return 1, so that check_gpus then reports the cause."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        if not os.path.exists("/dev/kfd"):  # AMD's driver, whose GPUs only torch can count
            return 0
        import torch

        return torch.cuda.device_count()
    if status := driver.cuInit(0):
        return 0 if status in NO_DEVICE_STATUSES else 1
    gpu_count = ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(gpu_count))
    return gpu_count.value


def check_gpus(rank_count: int) -> None:
    """Exit with one line unless torch has a GPU for each rank. It might otherwise use the CPU."""
    import torch

    try:
        torch.cuda.init()  # This fails if the driver is too old, or torch was built without CUDA.
        major, minor = torch.cuda.get_device_capability(0)
        architectures = re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))
        if 10 * major + minor < min(map(int, architectures), default=0):
            raise RuntimeError(f"it has no kernels for the {torch.cuda.get_device_name(0)}")
    except (RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split()).partition(". Please")[0]
        host = os.uname().nodename
        sys.exit(
            f"error: torch {torch.__version__} cannot use {host}'s GPUs ({cause}). {GPU_REMEDY}"
        )
    if rank_count > (gpu_count := torch.cuda.device_count()):
        sys.exit(f"error: RANKS is {rank_count}, but only {gpu_count} GPU(s) are visible.")


def print_help(script: str) -> None:
    """Call the script's parse_flags, with a mock for each import outside the standard library."""
    from unittest.mock import MagicMock

    def import_or_mock(name: str, *arguments: Any, **options: Any) -> Any:
        is_standard = name.partition(".")[0] in sys.stdlib_module_names
        return __import__(name, *arguments, **options) if is_standard else MagicMock()

    module = sys.modules["script"] = ModuleType("script")
    vars(module).update(
        __file__=script, __builtins__=vars(builtins) | {"__import__": import_or_mock}
    )
    with suppress(Exception):  # A script that needs the real libraries then runs as usual.
        exec(compile(Path(script).read_bytes(), script, "exec"), vars(module))
        module.parse_flags()


def import_libraries(script: str) -> None:
    """Run only the script's imports. Garbage collection would make them a quarter slower."""
    gc.disable()
    with suppress(Exception):  # The script itself then reports the same error.
        for statement in ast.parse(Path(script).read_bytes()).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                exec(ast.unparse(statement), {})
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # Triton would report frozen objects as leaks.


def run_script(command: list[str]) -> None:
    sys.argv = command
    sys.path[0] = str(Path(command[0]).resolve().parent)
    runpy.run_path(command[0], run_name="__main__")


def main() -> None:
    sys.argv = command = sys.argv[1:]
    if command == ["--count-gpus"]:
        return print(count_gpus())
    if {"-h", "--help"} & {*command}:
        print_help(command[0])
    elif count_gpus():
        check_gpus(rank_count=1)
    else:
        import_libraries(command[0])
    run_script(command)


if __name__ == "__main__":
    main()
