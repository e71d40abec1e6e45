#!/usr/bin/env bash
# Runs a recipe with chapter 03's launchers. Your flags come last, so they replace the recipe's.
#   launch_llama.sh 8b|70b|405b slurm --data DATA [flags]
#   launch_llama.sh 8b|70b|405b ssh HOSTS --data DATA [flags]
#   launch_llama.sh 8b|70b|405b logs|stop HOSTS
# The ranks first run check_cluster.py, and train only if it finds no problem. CHECK=0 skips that.
# NODES and RANKS replace the recipe's nodes and their 8 GPUs. sbatch reads SBATCH_TIMELIMIT
# (default here: a day), SBATCH_PARTITION and SBATCH_ACCOUNT.
set -euo pipefail

exit_with_error() {
  echo "error: $*" >&2
  exit 1
}

# Slurm's formats are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. Anything else, like UNLIMITED, gives 0.
convert_to_seconds() {
  local days=0 hours=0 minutes=0 seconds=0
  case $1 in
  *[!0-9:-]*) ;;
  *-*) IFS=-: read -r days hours minutes seconds <<<"$1" ;;
  *:*:*) IFS=: read -r hours minutes seconds <<<"$1" ;;
  *) IFS=: read -r minutes seconds <<<"$1" ;;
  esac
  echo $((((10#0$days * 24 + 10#0$hours) * 60 + 10#0$minutes) * 60 + 10#0$seconds))
}

usage="usage: $0 8b|70b|405b slurm|ssh HOSTS|logs HOSTS|stop HOSTS [flags]"
# GRACE covers a save in progress, then a step and another save, at 5 GB/s.
case ${1-} in
8b) node_count=1 grace_seconds=300 ;;
70b) node_count=4 grace_seconds=600 ;;
405b) node_count=8 grace_seconds=3600 ;;
*) exit_with_error "$usage" ;;
esac
[[ ${2-} == slurm || $# -ge 3 ]] || exit_with_error "$usage"
export GRACE=${GRACE:-$grace_seconds}
[[ $GRACE =~ ^(0|[1-9][0-9]*)$ ]] || exit_with_error "GRACE is '$GRACE', and must be in seconds."

here=$(cd "$(dirname "$0")" && pwd)
chapter_03=$here # `ladder copy` puts its files here.
[[ -f $chapter_03/launch.sbatch ]] || chapter_03=$here/../03-multi-node
read -ra flags <<<"$(tr '\r\n' '  ' <"$here/recipes/$1.flags")"

export SCRIPT=${SCRIPT:-$here/train_llm.py}
if [[ ${CHECK:-1} != 0 && ${SCRIPT##*/} != check_cluster.py ]]; then
  flags=(--train "$SCRIPT" "${flags[@]}")
  SCRIPT=$chapter_03/check_cluster.py
fi
# Buffers of several gigabytes are allocated and freed, which would fragment fixed segments.
export PYTORCH_ALLOC_CONF=${PYTORCH_ALLOC_CONF:-expandable_segments:True}

case $2 in
slurm)
  time_limit=${SBATCH_TIMELIMIT:-1-0}
  limit_seconds=$(convert_to_seconds "$time_limit")
  if ((limit_seconds > 0 && limit_seconds <= GRACE)); then # Refuse it before it waits in the queue.
    exit_with_error "SBATCH_TIMELIMIT is $limit_seconds s, and must be above GRACE, $GRACE s."
  fi
  exec sbatch --nodes "${NODES:-$node_count}" --gpus-per-node "${RANKS:-8}" --job-name "llama-$1" \
    --time "$time_limit" --signal "B:USR1@$GRACE" \
    "$chapter_03/launch.sbatch" "$here/launch.sh" "${flags[@]}" "${@:3}"
  ;;
ssh) exec "$chapter_03/launch_ssh.sh" start "$3" "${flags[@]}" "${@:4}" ;;
logs | stop) exec "$chapter_03/launch_ssh.sh" "$2" "$3" ;;
*) exit_with_error "$usage" ;;
esac
