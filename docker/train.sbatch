#!/bin/bash
# sbatch docker/train.sbatch AGENT ENV [flags], with `repertory` on the PATH of every node.
# The first component is the learner's node, and the second is the actors'.
#SBATCH --job-name=repertory --requeue --open-mode=append --time=24:00:00
#SBATCH --nodes=1 --ntasks=1 --cpus-per-task=4 --gpus=1
#SBATCH hetjob
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=8 --time=24:00:00
set -euo pipefail
port=$((20000 + SLURM_JOB_ID % 10000))

srun --het-group=1 repertory join "$(hostname):$port" &
# A requeued job keeps its id, so `serve` finds the folder and goes on from its last checkpoint.
# As the script's own process, it gets Slurm's SIGTERM, and saves before a preemption.
exec repertory serve "$@" --port "$port" --actors 0 --out "runs/slurm-$SLURM_JOB_ID"
