#!/bin/bash
#SBATCH --job-name=tandem
#SBATCH --nodes=4
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
# shellcheck disable=SC2329  # srun calls the functions.
set -euo pipefail

export CONFIG=${1:?Give the configuration file.}
export TRAINER_NODES=2

# A new secret for each start, unless the user has one. srun hands it on in the environment.
TANDEM_TOKEN=${TANDEM_TOKEN:-$(head -c 32 /dev/urandom | base64)}
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
server_nodes=$((${#nodes[@]} - TRAINER_NODES))
if ((server_nodes < 1)); then
    echo "The trainer takes $TRAINER_NODES nodes, and the servers need at least one more." >&2
    exit 2
fi
export TANDEM_TOKEN FIRST_NODE=${nodes[0]}

# Not --trainer.hosts.detect: under Slurm, JAX would give each process only one GPU of its node.
train() {
    exec tandem train "$CONFIG" --weights.listen 0.0.0.0:7700 \
        --trainer.hosts.count "$TRAINER_NODES" --trainer.hosts.index "$SLURM_PROCID" \
        --trainer.hosts.coordinator "$FIRST_NODE:7600" --trainer.hosts.advertise "$SLURMD_NODENAME"
}

# Slurm does not restart a task that fails. After SIGTERM a server exits with 0.
serve() {
    # With a trap, this shell outlasts SIGTERM, so the task runs until the server has handed its requests back.
    trap exit TERM
    until tandem serve --weights "$FIRST_NODE:7700"; do
        sleep 30
    done
}
export -f train serve

trainers=$(IFS=,; echo "${nodes[*]:0:TRAINER_NODES}")
servers=$(IFS=,; echo "${nodes[*]:TRAINER_NODES}")

srun --nodelist="$servers" --nodes="$server_nodes" --ntasks=$((server_nodes * SLURM_GPUS_ON_NODE)) \
    --ntasks-per-node="$SLURM_GPUS_ON_NODE" --gpus-per-task=1 --cpu-bind=none \
    --kill-on-bad-exit=0 --wait=0 --label bash -c serve &

status=0
srun --nodelist="$trainers" --nodes="$TRAINER_NODES" --ntasks="$TRAINER_NODES" \
    --ntasks-per-node=1 --cpu-bind=none --wait=0 --label bash -c train || status=$?

# --signal reaches the tasks and spares this shell, whereas scancel ends it, so a cancelled job stays cancelled.
if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
# The servers end with the job.
exit "$status"
