#!/bin/bash
# sbatch docker/train.sbatch AGENT ENV [flags], with `repertory` on the PATH of every node.
# The first component is the learner's node, and the second is the actors'.
# All nodes read the key from your shared home. If you have none, give --key a file that they can all read.
#SBATCH --job-name=repertory --requeue --open-mode=append --time=24:00:00 --signal=B:USR1@300
#SBATCH --nodes=1 --ntasks=1 --cpus-per-task=4 --gpus=1
#SBATCH hetjob
#SBATCH --nodes=2 --ntasks-per-node=1 --cpus-per-task=8 --time=24:00:00
set -u
if (($# < 2)) || [[ $1 == -* || $2 == -* ]]; then
  echo "Give AGENT and ENV first, and then any flags." >&2
  exit 2
fi
port=$((20000 + SLURM_JOB_ID % 10000))

# `join` imports no code and opens no file that the server names, so it is told these itself, and the key.
names=(--agent "$1" --env "$2") previous=
for word in "${@:3}"; do
  if [[ $previous == --env-kwargs || $previous == --key ]]; then names+=("$previous" "$word"); fi
  if [[ $word == --env-kwargs=* || $word == --key=* ]]; then names+=("$word"); fi
  previous=$word
done

# A requeued job keeps its id, so `serve` finds the folder and goes on from its last checkpoint.
# Your own --out or --actors comes later on the line, and so wins.
repertory serve "$1" "$2" --actors 0 --out "runs/slurm-$SLURM_JOB_ID" "${@:3}" --port "$port" &
learner=$!
# Without actors the learner would wait until the time limit.
{ srun --het-group=1 repertory join "$(hostname):$port" "${names[@]}" || kill -HUP "$learner"; } &

# Slurm sends USR1 five minutes before the time limit, and TERM at a preemption. It may send that TERM to
# the learner too. A second TERM would end the run at once, so the one from here is a HUP.
out_of_time=
trap 'out_of_time=yes; kill -TERM "$learner"' USR1
trap 'kill -HUP "$learner"' TERM
while
  wait "$learner"
  status=$?
  kill -0 "$learner" 2>/dev/null
do :; done
if [[ $out_of_time ]] && ((status > 128)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
