#!/usr/bin/env bash
# usage: sbatch --nodes=2 --gpus-per-node=8 --time=4:00:00 infra/slurm.sbatch train workers=16 key=value ...
# Activate pnpscale's environment first, and submit from a shared file system. `scancel` saves and stops.
#SBATCH --job-name=pnpscale
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --signal=B:USR1@180
#SBATCH --open-mode=append
set -euo pipefail

command=${1:?give a command, such as train}
shift

scratch=$(mktemp -d /tmp/pnpXXXXXX)
port=$((20000 + SLURM_JOB_ID % 5000 * 2))
address=$(scontrol show node "$SLURMD_NODENAME" | grep -oP 'NodeAddr=\K\S+'):$port
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled

# Slurm sends SIGTERM to every process when it preempts or cancels a job, and Ray must last until the run has saved.
# RHEL 8's env cannot block a signal, and Ray would undo an ignored one with its own handlers.
block_term=(python -c 'import os, signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.execvp(sys.argv[1], sys.argv[1:])')

# usage: start_ray SRUN_OPTION... COMMAND...
start_ray() {
    "${block_term[@]}" srun --overlap --quiet --cpus-per-task="$SLURM_CPUS_ON_NODE" "$@" \
        --block --num-cpus="$SLURM_CPUS_ON_NODE" --min-worker-port=0 --max-worker-port=0 \
        --dashboard-agent-listen-port=0 >/dev/null &
    steps+=("$SLURM_JOB_ID.${#steps[@]}")
}

steps=()
trap 'scancel --signal=KILL "${steps[@]}" 2>/dev/null || true; rm -rf "$scratch"' EXIT
# A head that does not find this file in its home asks cloud metadata services where it is.
echo '{}' >"$scratch/ray_bootstrap_config.yaml"
start_ray --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" \
    "${block_term[@]}" env HOME="$scratch" PNPSCALE_REAL_HOME="$HOME" PYTHONUSERBASE="$(python -m site --user-base)" \
    ray start --head --port="$port" --temp-dir="$scratch" --include-dashboard=false \
    --ray-client-server-port=$((port + 1))
until ray health-check --address="$address" &>/dev/null; do
    kill -0 $! # ends the job if the head has failed
    sleep 1
done
if ((others = SLURM_JOB_NUM_NODES - 1)); then
    start_ray --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
        "${block_term[@]}" ray start --address="$address"
fi

# A requeued job keeps its number, so it resumes. The caller's keys come last, and win.
python -m "pnpscale.$command" "run.dir=runs/slurm-$SLURM_JOB_ID" "cluster.address=$address" \
    cluster.wait_seconds=300 "$@" &
driver=$!
out_of_time=''
trap 'out_of_time=yes; kill -TERM "$driver" 2>/dev/null || true' USR1
trap 'kill -TERM "$driver" 2>/dev/null || true' TERM

status=0
while kill -0 "$driver" 2>/dev/null; do wait "$driver" || true; done # a trap ends a wait early
wait "$driver" || status=$?
if [[ $out_of_time && $status != 0 && $status != 1 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
