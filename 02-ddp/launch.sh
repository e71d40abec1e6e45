#!/usr/bin/env bash
# Starts a rank on each GPU, or two on the CPU if there is none. RANKS=N sets the number.
# All flags go to train_llm.py.
set -euo pipefail

here=$(dirname "$0")
script=$here/train_llm.py
for flag; do
  if [[ $flag == -h || $flag == --help ]]; then exec python3 "$here/launch.py" "$script" "$@"; fi
done

if [[ ! ${RANKS:-1} =~ ^[1-9][0-9]*$ ]]; then
  echo "error: RANKS is '$RANKS', and must be a positive integer." >&2
  exit 1
fi

gpu_count=$(python3 "$here/launch.py" --count-gpus)
if ((gpu_count == 0)); then
  # Make glibc keep freed memory. By default, it gets each large CPU tensor from the kernel again.
  export MALLOC_MMAP_MAX_=${MALLOC_MMAP_MAX_:-0}
  export MALLOC_TRIM_THRESHOLD_=${MALLOC_TRIM_THRESHOLD_:-4000000000}
  # Its caches of small blocks would keep large ones from merging, and the heap would keep growing.
  export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0}
fi

rank_count=${RANKS:-$((gpu_count ? gpu_count : 2))}
core_count=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
thread_count=$((core_count > rank_count ? core_count / rank_count : 1))
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$thread_count}

# The ranks connect through the loopback interface, since a laptop's own name may not resolve.
if [[ $OSTYPE == linux* ]]; then loopback=lo; else loopback=lo0; fi
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$loopback}

# launch_ranks.py is torchrun with a few changes, which it lists. `torchrun=(torchrun)` also works.
torchrun=(python3 -u "$here/launch_ranks.py")
exec "${torchrun[@]}" --standalone --local-addr 127.0.0.1 --nproc-per-node "$rank_count" \
  "$script" "$@"
