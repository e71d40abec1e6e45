#!/usr/bin/env bash
# Trains on the first GPU, or on the CPU if there is none. All flags go to train_llm.py.
set -euo pipefail

here=$(dirname "$0")
gpu_count=$(python3 "$here/launch.py" --count-gpus)
if ((gpu_count == 0)); then
  # Make glibc keep freed memory. By default, it gets each large CPU tensor from the kernel again.
  export MALLOC_MMAP_MAX_=${MALLOC_MMAP_MAX_:-0}
  export MALLOC_TRIM_THRESHOLD_=${MALLOC_TRIM_THRESHOLD_:-4000000000}
  # Its caches of small blocks would keep large ones from merging, and the heap would keep growing.
  export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0}
fi

# This is `python3 train_llm.py`, after a check that torch can use the GPU.
exec python3 "$here/launch.py" "$here/train_llm.py" "$@"
