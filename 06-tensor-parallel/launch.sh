#!/usr/bin/env bash
# Starts this node's ranks. All flags go to the script. Environment variables:
#   NODES     nodes in the job, or MIN:MAX for an elastic one (default: 1)
#   HEAD      HOST[:PORT] of the rendezvous; needed for more than one node
#   RANKS     ranks on this node (default: one on each GPU, or two on the CPU)
#   RESTARTS  how often torchrun restarts after a crash (default: 0 on one node, else 3)
#   GRACE     seconds that a step and a save may take after Ctrl-C or SIGTERM (default: 120)
#   SCRIPT    what to run (default: the train_llm.py in this directory)
# Other torchrun options go in PET_ variables, such as PET_LOCAL_ADDR for --local-addr.
set -euo pipefail
trap '' USR1 # This signal is for the ranks. It would kill torchrun.

here=$(dirname "$0")
script=${SCRIPT:-$here/train_llm.py}
for flag; do
  if [[ $flag == -h || $flag == --help ]]; then exec python3 "$here/launch.py" "$script" "$@"; fi
done

for name in RANKS GRACE; do
  [[ ${!name:-1} =~ ^[1-9][0-9]*$ || $name=${!name} == GRACE=0 ]] && continue
  echo "error: $name is '${!name}', and must be a positive integer." >&2
  exit 1
done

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

if [[ ${NODES:-1} == 1 ]]; then
  # The ranks connect through the loopback interface, since a laptop's own name may not resolve.
  if [[ $OSTYPE == linux* ]]; then loopback=lo; else loopback=lo0; fi
  export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$loopback}
  options=(--standalone --local-addr 127.0.0.1 --max-restarts "${RESTARTS:-0}")
else
  options=(--nnodes "$NODES" --max-restarts "${RESTARTS:-3}" --rdzv-backend c10d
    --rdzv-endpoint "${HEAD:?set HEAD to the name of the first node}")
fi
# In a store shared with torchrun, restarted ranks would find the addresses of the dead ones.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
# With offload (chapter 07), a rank needs the cores and the memory that are nearest to its GPU.
if [[ " $* " == *" --cpu-offload "* ]] && ((gpu_count > 0)); then options+=(--numa-binding node); fi

# launch_ranks.py is torchrun with a few changes, which it lists. `torchrun=(torchrun)` also works.
torchrun=(python3 -u "$here/launch_ranks.py")
exec "${torchrun[@]}" "${options[@]}" --nproc-per-node "$rank_count" "$script" "$@"
