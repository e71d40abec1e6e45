#!/usr/bin/env bash
# Runs a job on the nodes in a hosts file, one name a line. The first hosts the rendezvous.
#   launch_ssh.sh start HOSTS [flags]   start launch.sh on each; the job outlives this terminal
#   launch_ssh.sh logs HOSTS            follow every node's output until the job ends
#   launch_ssh.sh stop HOSTS            let the job save, and wait until none of it is left
# All nodes must see this directory, the current one and the Python environment at the same paths.
# launch.sh's variables are forwarded. PORT is the rendezvous port, and SSH the ssh command.
set -euo pipefail

exit_with_error() {
  echo "error: $*" >&2
  exit 1
}

[[ $# -ge 2 && $1 =~ ^(start|logs|stop)$ ]] ||
  exit_with_error "usage: $0 start|logs|stop HOSTS [flags]"
action=$1
hosts_file=$2
shift 2
[[ -f $hosts_file ]] || exit_with_error "there is no hosts file $hosts_file"
hosts=()
while read -r host; do
  [[ $host =~ ^[[:alnum:]_][[:alnum:]_.@-]*$ ]] ||
    exit_with_error "'$host' in $hosts_file is not a host name"
  [[ " ${hosts[*]-} " != *" $host "* ]] || exit_with_error "$host is in $hosts_file twice"
  hosts+=("$host")
done < <(sed $'1s/^\xef\xbb\xbf//; s/#.*//' "$hosts_file" | tr '\r' '\n' | grep '[^[:space:]]')
[[ ${#hosts[@]} -gt 0 ]] || exit_with_error "$hosts_file names no host"
read -ra ssh <<<"${SSH:-ssh}"
forwarded_names='PATH|LD_LIBRARY_PATH|PYTHONPATH|NODES|HEAD|RANKS|RESTARTS|GRACE|SCRIPT'
forwarded_prefixes='HF|WANDB|CUDA|OMP|NCCL|GLOO|FI|OFI|TORCH|PYTORCH|PET|TORCHINDUCTOR|TRITON'

# The next four functions run on the hosts. All processes of a job have its tag in their
# environment, so they are found even if torchrun has died, and no other process is signalled.
list_job_pids() {
  grep -lszxF "LADDER_JOB=$job_tag" /proc/[0-9]*/environ | cut -d/ -f3
}

start_job() {
  cd "$directory"
  mkdir -p "$(dirname "$log")"
  export "${@:2:$1}" # not as arguments of a command, where anyone could read a token
  LADDER_JOB=$job_tag setsid -f "${@:$1+2}" >>"$log" 2>&1 </dev/null
}

follow_log() {
  while [[ -n $(list_job_pids) ]]; do sleep 1; done >/dev/null 2>&1 &
  tail -n +1 -f "$log" --pid $!
}

stop_job() {
  list_job_pids | xargs -r kill -TERM 2>/dev/null || true
  while [[ -n $(list_job_pids) && $SECONDS -lt $1 ]]; do sleep 0.2; done
  while [[ -n $(list_job_pids) ]]; do list_job_pids | xargs -r kill -KILL 2>/dev/null || true; done
}

# Runs a function on a host. Its arguments are sent on stdin, quoted, so they stay as typed.
run_on_host() {
  local directory=$PWD
  local log=$PWD/runs/ssh-logs/$1.log
  local job_tag
  job_tag="$1 $(realpath "$hosts_file")"
  {
    declare -p directory log job_tag
    declare -f list_job_pids start_job follow_log stop_job
    printf '%q ' "${@:2}"
  } | "${ssh[@]}" -o BatchMode=yes -o ConnectTimeout=10 "$1" bash -es
}

run_on_all_hosts() {
  local pids=() status=0
  for host in "${hosts[@]}"; do
    run_on_host "$host" "$@" 2>&1 | sed -u "s/^/$host: /" &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  return "$status"
}

case $action in
start)
  job_pids=$(run_on_all_hosts list_job_pids) ||
    exit_with_error "cannot reach every host over ssh:"$'\n'"$job_pids"
  ! grep -qE ': [0-9]+$' <<<"$job_pids" ||
    exit_with_error "the job of $hosts_file is running. Stop it first."
  export NODES=${NODES:-${#hosts[@]}}
  export HEAD=${HEAD:-${hosts[0]#*@}:${PORT:-29400}}
  variables=() # A remote shell starts without this terminal's environment.
  for name in $(compgen -e | grep -xE "$forwarded_names|($forwarded_prefixes)_.*"); do
    variables+=("$name=${!name}")
  done
  launcher=$(dirname "$0")/launch.sh
  if ! run_on_all_hosts start_job "${#variables[@]}" "${variables[@]}" "$launcher" "$@"; then
    run_on_all_hosts stop_job 0
    exit_with_error "could not start on every host"
  fi
  echo "Started on ${hosts[*]}. The logs are in runs/ssh-logs."
  ;;
logs) run_on_all_hosts follow_log ;;
stop) run_on_all_hosts stop_job "${GRACE:-120}" ;;
esac
