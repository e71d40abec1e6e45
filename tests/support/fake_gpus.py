"""Preludes that make the driver and torch report GPUs, for tests of the launchers' decisions."""

ALL_GPUS_VISIBLE = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}

DRIVER = """
import ctypes, types
def load_library(name, *arguments, load=ctypes.CDLL, **options):
    if name != "libcuda.so.1":
        return load(name, *arguments, **options)
    def write_count(reference):
        reference._obj.value = {count}
    return types.SimpleNamespace(cuInit=lambda flags: {status}, cuDeviceGetCount=write_count)
ctypes.CDLL = load_library
"""

TORCH = """
import torch
torch.version.cuda = "13.0"
torch.cuda.init = lambda: None
torch.cuda.device_count = lambda: {count}
torch.cuda.is_available = lambda: {is_available}
torch.cuda.get_arch_list = lambda: ["sm_75", "sm_90"]
torch.cuda.get_device_capability = lambda *_: {capability}
torch.cuda.get_device_name = lambda *_: {name!r}
"""


def fake_driver(count, status=0):
    """`status` is the result of cuInit."""
    return DRIVER.format(count=count, status=status)


def fake_torch(count, is_available=True, capability=(9, 0), name="H100"):
    return TORCH.format(count=count, is_available=is_available, capability=capability, name=name)
