#!/usr/bin/env bash
# Train on one node or many, save before the time limit, and requeue. From the repository's root:
#
#   sbatch --nodes=2 --gpus-per-node=8 --exclusive --time=4:00:00 \
#       slurm/train.sbatch RUN_DIR [CONFIG.yaml] [key=value ...]
#
# Slurm sends a warning signal 30 minutes before the time limit. That must leave time for one step
# and a save; change it with --signal=B:USR1@SECONDS.
# --mem=0 asks for all of a node's memory, which --exclusive does not. To share a node, give --mem.
# docs/clusters.md describes the environment variables that are read below.
#
#SBATCH --job-name=megatron-fp4
#SBATCH --ntasks-per-node=1
#SBATCH --mem=0
#SBATCH --signal=B:USR1@1800
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if (($# == 0)) || [[ -f $1 || $1 == run.dir=* ]]; then
    echo "usage: sbatch [options] slurm/train.sbatch RUN_DIR [CONFIG.yaml] [key=value ...]" >&2
    exit 2
fi
mkdir -p -- "$1"
run_dir=$(realpath -- "$1")
shift

# Slurm runs a spooled copy of this script, so $0 does not lead to the repository.
repository=${MEGATRON_FP4_DIR:-$SLURM_SUBMIT_DIR}
if [[ ! -f $repository/train_grpo.py ]]; then
    echo "error: $repository has no train_grpo.py. Set MEGATRON_FP4_DIR to the repository." >&2
    exit 2
fi
requeues=${SLURM_RESTART_COUNT:-0}
max_requeues=${MAX_REQUEUES:-20}

# SIGUSR1 would kill torchrun, so the trap writes a stop file in place of forwarding it. The trainer
# removes that file if it has saved and still has steps left, which asks for a requeue.
stop_file=$run_dir/stop
warned=false
cancelled=false
rm -f -- "$stop_file"
trap 'warned=true; touch -- "$stop_file"; echo "The time limit is near: stopping."' USR1
# Slurm sends SIGTERM to the ranks too. This script survives it, so that they have time to save.
trap 'cancelled=true' TERM

# Under Pyxis an image's variables override the job's, so each task sets these again.
variables=("OUR_CODE=$repository:$repository/kernels")
task='PYTHONPATH=$OUR_CODE${PYTHONPATH:+:$PYTHONPATH} PET_NODE_RANK=$SLURM_NODEID exec "$@"'

srun_options=(--kill-on-bad-exit=1 --cpu-bind=none)
if [[ ${SLURM_CPUS_PER_TASK:-} ]]; then
    srun_options+=(--cpus-per-task="$SLURM_CPUS_PER_TASK") # srun may not inherit it.
fi
if [[ ${CONTAINER_IMAGE:-} ]]; then
    python=${PYTHON:-python}
    mounts=$repository:$repository,$run_dir:$run_dir${CONTAINER_MOUNTS:+,$CONTAINER_MOUNTS}
    [[ $PWD == "$repository" ]] || mounts+=,$PWD:$PWD
    # Without the user's cache, each start would download the model into the container.
    hf_home=${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}
    variables+=("HF_HOME=$hf_home" "HF_HUB_CACHE=${HF_HUB_CACHE:-$hf_home/hub}")
    for folder in "$hf_home" ${HF_HUB_CACHE:+"$HF_HUB_CACHE"}; do
        if [[ $mounts, != *":$folder"[,:]* ]]; then # CONTAINER_MOUNTS may already provide it.
            mkdir -p -- "$folder"
            mounts+=,$folder:$folder
        fi
    done
    srun_options+=(
        --container-image="$CONTAINER_IMAGE" --container-mounts="$mounts" --container-workdir="$PWD"
    )
else
    python=${PYTHON:-$repository/.venv/bin/python}
fi

# MASTER_ADDR and MASTER_PORT are ignored, since a login shell may hold those of another job.
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
address=$(scontrol show node "$first_node" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
port=${RENDEZVOUS_PORT:-$((20000 + SLURM_JOB_ID % 10000))} # Jobs may share a node.

echo "Job $SLURM_JOB_ID on $SLURM_JOB_NODELIST, requeued $requeues times so far."
srun "${srun_options[@]}" env "${variables[@]}" bash -c "$task" torchrun \
    "$python" -m torch.distributed.run \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${RANKS_PER_NODE:-${SLURM_GPUS_ON_NODE:-gpu}}" \
    --master-addr="$address" --master-port="$port" \
    "$repository/train_grpo.py" "$@" "run.dir=$run_dir" &
ranks=$!

# A trapped signal ends `wait` early, so wait again until srun has exited.
while kill -0 "$ranks" 2>/dev/null; do wait "$ranks" || true; done
status=0
wait "$ranks" || status=$?

# Requeue only if the warning came, and the trainer stopped cleanly with steps left.
if [[ -e $stop_file ]] || ! $warned || $cancelled || ((status != 0)); then
    rm -f -- "$stop_file"
    exit "$status"
fi
if ((requeues >= max_requeues)); then
    echo "error: the run is saved but unfinished, and MAX_REQUEUES=$max_requeues is used up." \
        "Submit it again to resume." >&2
    exit 1
fi
echo "Requeueing."
scontrol requeue "$SLURM_JOB_ID"
