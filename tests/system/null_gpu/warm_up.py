"""The fork server imports this once, so that no rank has to. It must not start CUDA."""

import atexit
import gc
import importlib
import sys

from torch._inductor.codecache import torch_key
from triton.runtime.cache import triton_key

# transformers would import torchao, which starts CUDA. The ranks of the fp8 extra import it later.
sys.modules["torchao"] = None  # type: ignore[assignment]
for name in (
    "accelerate",
    "datasets",
    "torch._inductor.compile_fx",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.pipelining",
    "torch.distributed.tensor.parallel",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)
del sys.modules["torchao"]

torch_key()  # the compilers' caches depend on these checksums of their own files
triton_key()
gc.freeze()
atexit.register(gc.unfreeze)  # as the chapters do, for Triton's sake
