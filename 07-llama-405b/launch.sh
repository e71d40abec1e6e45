#!/usr/bin/env bash
# Starts this machine's share of a job. All flags go to the script. Settings:
#   NODES     machines in the job, or MIN:MAX for an elastic one (default: 1)
#   HEAD      HOST[:PORT] of the machine where they meet; needed for more than one
#   RANKS     ranks on this machine (default: one on each GPU, or two on the CPU)
#   RESTARTS  how often torchrun restarts after a failure (default: 0 alone, else 3)
#   GRACE     seconds from SIGTERM to SIGKILL, which must cover a step and a save (default: 120)
#   SCRIPT    what to run (default: the train_llm.py beside this file)
# Other torchrun options go in PET_ variables, such as PET_LOCAL_ADDR for --local-addr.
set -euo pipefail
trap '' USR1 # it is meant for the ranks; it would kill torchrun and leave them behind

# Have glibc keep freed memory. By default every large CPU tensor is fetched anew from the kernel.
export MALLOC_MMAP_MAX_=${MALLOC_MMAP_MAX_:-0} MALLOC_TRIM_THRESHOLD_=${MALLOC_TRIM_THRESHOLD_:-4000000000}
# Its caches of small blocks would keep large ones from merging, and the heap would keep growing.
export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0}

ranks=${RANKS:-$(python3 -c 'import torch; print(torch.cuda.device_count() or 2)')}
cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > ranks ? cores / ranks : 1))}

if [[ ${NODES:-1} == 1 ]]; then
  meeting=(--standalone --max-restarts "${RESTARTS:-0}")
else
  meeting=(--nnodes "$NODES" --max-restarts "${RESTARTS:-3}" --rdzv-backend c10d
    --rdzv-endpoint "${HEAD:?set HEAD to the name of the first machine}")
fi
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${GRACE:-120}
# In a store shared with torchrun, restarted ranks find the addresses of the dead ones.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

exec python3 -m torch.distributed.run "${meeting[@]}" --nproc-per-node "$ranks" \
  "${SCRIPT:-$(dirname "$0")/train_llm.py}" "$@"
