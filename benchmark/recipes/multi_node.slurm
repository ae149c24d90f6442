#!/bin/bash
# One trainer on several machines. Submit it from the clone, in a folder that all of them share:
#
#     sbatch --nodes 4 benchmark/recipes/multi_node.slurm lm_human_preference_details/train_policy_accelerate.py --resume ...
#     sbatch --nodes 4 benchmark/recipes/multi_node.slurm --no_python lmhp-policy --resume ...
#
# Add your cluster's partition, account and time limit. Variables: CONFIG (an accelerate config), PYTHON and PORT.
#SBATCH --job-name=lmhp
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
set -euo pipefail
(($#)) || { echo "error: there is nothing to run; give a trainer and its flags" >&2; exit 2; }
read -r first < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# Only srun's task knows its machine's number, hence the inner shell. A machine that fails ends the others.
srun --kill-on-bad-exit=1 bash -c 'exec "$0" -m accelerate.commands.launch --machine_rank "$SLURM_NODEID" "$@"' \
    "${PYTHON:-.venv/bin/python}" --config_file "${CONFIG:-benchmark/configs/multi_node.yaml}" \
    --num_machines "$SLURM_NNODES" --num_processes $((SLURM_NNODES * SLURM_GPUS_ON_NODE)) \
    --main_process_ip "$first" --main_process_port "${PORT:-29500}" "$@"
