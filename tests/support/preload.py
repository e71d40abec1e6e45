"""The imports that the harness's fork server does once for all jobs."""

import atexit
import gc
from importlib import import_module

from support.harness import CHAPTERS, import_chapter

import_chapter(CHAPTERS[-1].chapter)
import_module("peft")
import_module("torch.distributed.run")
import_module("transformers.models.llama.modeling_llama")
import_module("transformers.models.gpt2.tokenization_gpt2")
import_module("transformers.models.auto.tokenization_auto")
# Its table of renamings takes half a second to build, which every job would spend again.
import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
gc.freeze()
atexit.register(gc.unfreeze)  # Triton reports frozen objects as leaks
