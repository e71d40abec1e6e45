#!/usr/bin/env bash
# Starts this machine's share of a job. All flags go to the script. Settings:
#   NODES     machines in the job, or MIN:MAX for an elastic one (default: 1)
#   HEAD      HOST[:PORT] of the machine where they meet; needed for more than one
#   RANKS     ranks on this machine (default: one on each GPU, or two on the CPU)
#   RESTARTS  how often torchrun restarts after a failure (default: 0 alone, else 3)
#   GRACE     seconds that a step and a save may take after Ctrl-C or SIGTERM (default: 120)
#   SCRIPT    what to run (default: the train_llm.py beside this file)
# Other torchrun options go in PET_ variables, such as PET_LOCAL_ADDR for --local-addr.
set -euo pipefail
trap '' USR1 # it is meant for the ranks; it would kill torchrun and leave them behind

gpus=0
if [[ -n ${CUDA_VISIBLE_DEVICES-all} ]]; then # set but empty, it asks for the CPU
  # Under an old driver, torch counts GPUs that it cannot use. One rank is enough to report that.
  gpus=$(python3 -W ignore -c 'from torch.cuda import device_count, is_available
print(device_count() if is_available() else min(device_count(), 1))')
fi
if ((gpus == 0)); then
  # Have glibc keep freed memory. By default every large CPU tensor is fetched anew from the kernel.
  export MALLOC_MMAP_MAX_=${MALLOC_MMAP_MAX_:-0} MALLOC_TRIM_THRESHOLD_=${MALLOC_TRIM_THRESHOLD_:-4000000000}
  # Its caches of small blocks would keep large ones from merging, and the heap would keep growing.
  export GLIBC_TUNABLES=${GLIBC_TUNABLES:-glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0}
fi

ranks=${RANKS:-$((gpus ? gpus : 2))}
cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > ranks ? cores / ranks : 1))}

if [[ ${NODES:-1} == 1 ]]; then
  # The ranks meet on the loopback interface, because a laptop's own name often leads nowhere.
  if [[ $OSTYPE == linux* ]]; then loopback=lo; else loopback=lo0; fi
  export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-$loopback}
  meeting=(--standalone --local-addr 127.0.0.1 --max-restarts "${RESTARTS:-0}")
else
  meeting=(--nnodes "$NODES" --max-restarts "${RESTARTS:-3}" --rdzv-backend c10d
    --rdzv-endpoint "${HEAD:?set HEAD to the name of the first machine}")
fi
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${GRACE:-120}
# In a store shared with torchrun, restarted ranks find the addresses of the dead ones.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

# This is the torchrun command, except for Ctrl-C. The first one lets the ranks save, and ends
# without a traceback. The second kills them, since a rank that hangs would not answer a request.
export PET_SIGNALS_TO_HANDLE=${PET_SIGNALS_TO_HANDLE:-SIGTERM,SIGHUP,SIGQUIT}
torchrun='
import psutil, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.run import main

def stop_ranks(*_):
    signal.signal(signal.SIGINT, kill_ranks)
    raise SignalException("Ctrl-C", signal.SIGINT)  # torchrun passes it on, and waits

def kill_ranks(*_):
    for rank in psutil.Process().children():
        rank.kill()

signal.signal(signal.SIGINT, stop_ranks)
try:
    main()
except SignalException as stop:
    sys.exit(128 + stop.sigval)
'
exec python3 -c "$torchrun" "${meeting[@]}" --nproc-per-node "$ranks" \
  "${SCRIPT:-$(dirname "$0")/train_llm.py}" "$@"
