"""Builds the null driver, and gives the environment in which a process finds null GPUs."""

import hashlib
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
PACKAGES = Path(sysconfig.get_path("platlib"))
# The driver and the compiled kernels live in the virtual environment, and are deleted with it.
# Inductor keeps its timings of kernels there too, and these must never be used on a real GPU.
CACHE = Path(sys.prefix, "null-gpu")
ARCHITECTURES = (75, 80, 86, 89, 90)
SUPPORTED = (platform.system(), platform.machine()) == ("Linux", "x86_64")
CUDA_HEADERS = PACKAGES / "triton/backends/nvidia/include"
HEADERS = [CUDA_HEADERS, PACKAGES / "nvidia/cu13/include", PACKAGES / "nvidia/nccl/include"]
# Python runs this line of a .pth file at start-up, even in a process with a PYTHONPATH of its own.
STARTUP = (
    "import os, sys; hooks = os.environ.get('NULL_GPU_HOOKS'); "
    "hooks and (sys.path.append(hooks), __import__('null_startup'))\n"
)


@dataclass(frozen=True)
class Machine:
    """A machine with null GPUs. run.py's flags explain the fields."""

    gpus: int = 1
    memory_gb: float = 80
    sm: int = 90
    packed_rows: bool = False
    hollow_host: bool = False

    def create_environment(self, logs: Path) -> dict[str, str]:
        """Return the variables to add for a process, which then writes its log to `logs`."""
        driver = build_driver()
        return {
            "LD_PRELOAD": prepend_path("LD_PRELOAD", "libcuda.so.1"),
            "LD_LIBRARY_PATH": prepend_path("LD_LIBRARY_PATH", driver),
            "NULL_GPU_HOOKS": str(HERE / "site"),
            "PYTHONPYCACHEPREFIX": str(CACHE / "bytecode"),  # pip is told not to compile it all
            "PYTHONDONTWRITEBYTECODE": "",
            "PATH": prepend_path("PATH", Path(sys.executable).parent),
            "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(self.gpus))),
            "NULL_GPU_COUNT": str(self.gpus),
            "NULL_GPU_BYTES": str(int(self.memory_gb * 1e9)),
            "NULL_GPU_SM": str(self.sm),
            "NULL_GPU_PACKED_ROWS": str(int(self.packed_rows)),
            "NULL_GPU_HOLLOW_HOST": str(int(self.hollow_host)),
            "NULL_GPU_LOGS": str(logs.resolve()),
            "TRITON_LIBCUDA_PATH": str(driver),
            "TRITON_CACHE_DIR": str(CACHE / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(CACHE / f"inductor-sm{self.sm}"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }


def prepend_path(variable: str, entry: str | Path) -> str:
    return os.pathsep.join(filter(None, [str(entry), os.environ.get(variable)]))


@cache
def build_driver() -> Path:
    """Return the driver's directory. It is compiled once for each source and torch version."""
    sources = sorted((HERE / "driver").iterdir())
    source_bytes = b"".join(file.read_bytes() for file in [*sources, HERE / "device.py"])
    directory = CACHE / f"driver-{version('torch')}-{hashlib.sha256(source_bytes).hexdigest()[:12]}"
    if directory.exists():
        return directory
    CACHE.mkdir(exist_ok=True)
    (PACKAGES / "null_gpu.pth").write_text(STARTUP)
    with tempfile.TemporaryDirectory(dir=CACHE) as temporary_directory:
        build_directory = Path(temporary_directory, "driver")
        stubs_path = Path(temporary_directory, "stubs.c")
        build_directory.mkdir()
        # A weak definition is overridden by the driver's own, where it has one.
        stubs = [
            f"__attribute__((weak)) int {name}(void) {{ return 0; }}" for name in list_api_names()
        ]
        stubs_path.write_text("\n".join(stubs))
        # CUDA's header for fp16 includes this one, which no wheel brings and C does not need.
        Path(temporary_directory, "nv").mkdir()
        Path(temporary_directory, "nv/target").touch()
        command = ["gcc", "-shared", "-fPIC", "-Wall", "-Wl,-soname,libcuda.so.1"]
        command += [f"-isystem{headers}" for headers in [*HEADERS, temporary_directory]]
        command += [str(file) for file in [*sources, stubs_path] if file.suffix == ".c"]
        subprocess.run(
            [*command, "-o", build_directory / "libcuda.so.1", "-ldl", "-lpthread"], check=True
        )
        for alias in ("libcuda.so", "libnvidia-ml.so.1"):
            (build_directory / alias).symlink_to("libcuda.so.1")
        try:
            build_directory.rename(directory)
        except OSError:
            if not directory.exists():  # Otherwise, another process has just built the same.
                raise
    return directory


def list_api_names() -> list[str]:
    """Return each function of CUDA, cuBLAS, CUPTI, NCCL and NVML that torch or Triton call."""
    libraries = sorted((PACKAGES / "torch/lib").glob("*.so"))
    imports = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    names = re.findall(r" U ((?:cuda[A-Z]|cublas[A-Z]|cupti[A-Z]|nccl[A-Z])\w+)", imports)
    names += re.findall(r"\bcu[A-Z]\w+", (CUDA_HEADERS / "cuda.h").read_text())
    driver_api = (PACKAGES / "torch/include/c10/cuda/driver_api.h").read_text()
    names += [*re.findall(r"_\((nvml\w+)\)", driver_api), "nvmlInit"]
    # The real libraries implement the first kind without a GPU. The second would bypass our stubs.
    implemented_pattern = re.compile(
        r"GetError(String|Name)|nccl(GetVersion|GetLastError)|cublas.*GetVersion"
    )
    private_pattern = re.compile(r"cuGetProcAddress|cuGetExportTable")
    return sorted(
        {
            name
            for name in names
            if not implemented_pattern.search(name) and not private_pattern.match(name)
        }
    )
