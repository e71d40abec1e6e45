#!/usr/bin/env bash
#SBATCH --job-name=train_llm
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
#
# Submit with your Python environment active, and name the launch.sh of any chapter from 03 on:
#   sbatch --nodes 2 --gpus-per-node 8 --time 4:00:00 launch.sbatch ./launch.sh [flags]
# Five minutes before the time limit, and when it is preempted, the run saves and the job is
# requeued. To save and end the job instead: scancel --signal USR1 JOB
# If you pass another --signal B:USR1@SECONDS, set GRACE to the same number.
set -euo pipefail

# The job would get its warning as it starts, and then take one step in each allocation.
read -r start_time end_time < <(SLURM_TIME_FORMAT=%s squeue -h -j "$SLURM_JOB_ID" -o '%S %e')
if [[ $start_time$end_time =~ ^[0-9]+$ ]] && ((end_time - start_time <= ${GRACE:-300})); then
  echo "error: the time limit is $((end_time - start_time)) s, and must be above GRACE," \
    "the ${GRACE:-300} s that are reserved for a save. Raise --time." >&2
  exit 1
fi

export NODES=$SLURM_JOB_NUM_NODES
# A port from the job's id keeps two jobs on one node apart.
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p):$((20000 + SLURM_JOB_ID % 10000))
export HEAD

is_warned=false
output_file=$(mktemp)
trap 'rm -f "$output_file"' EXIT
trap 'is_warned=true' USR1
(srun --kill-on-bad-exit --cpus-per-task "$SLURM_CPUS_ON_NODE" \
  bash -c 'trap "" USR1; exec "$@"' - "${@:?name a launch.sh, then its flags}" |
  tee "$output_file") &
step_pid=$!

while kill -0 "$step_pid" 2>/dev/null; do
  # The signal is repeated, because ranks that are still starting ignore it.
  if $is_warned; then scancel --signal USR1 "$SLURM_JOB_ID" || true; fi
  sleep 2
done
status=0
wait "$step_pid" || status=$?

if ((status == 0)); then # The run has finished, or the user or the warning has paused it.
  $is_warned && grep -q 'stopped after step' "$output_file" || exit 0
else
  # Slurm would count a preempted job that ends within its GraceTime as failed, and drop it.
  job_record=$(SLURM_TIME_FORMAT=standard scontrol show job "$SLURM_JOB_ID")
  [[ $job_record == *' PreemptTime='[0-9]* ]] || exit "$status"
fi
rm "$output_file"
scontrol requeue "$SLURM_JOB_ID"
