#!/usr/bin/env bash
# Train on several nodes without Slurm. Run this on each node, from a repository and into a run.dir
# that all of them share. For the second of two nodes:
#
#   examples/torchrun_nodes.sh 2 1 first-node examples/qwen3-30b-a3b-16xh100.yaml
#
# `touch <run.dir>/stop` saves and stops all nodes; the same commands then resume the run.
set -euo pipefail

if (($# < 3)); then
    echo "usage: $0 NODES NODE_RANK ADDRESS_OF_NODE_0 [CONFIG.yaml] [key=value ...]" >&2
    exit 2
fi
repository=$(dirname "$0")/..

exec "${PYTHON:-$repository/.venv/bin/python}" -m torch.distributed.run \
    --nnodes="$1" --node-rank="$2" --master-addr="$3" --master-port="${RENDEZVOUS_PORT:-29500}" \
    --nproc-per-node="${RANKS_PER_NODE:-gpu}" \
    "$repository/train_grpo.py" "${@:4}"
