#!/bin/bash
# Adds drives to an archive. Each element of the array takes its part of every drive.
# From the top of the checkout:
#   python examples/lidar/generate.py drives
#   sbatch [--sif=moorage-lidar.sif] examples/lidar/add.sh archive drives/*
# From the environment:
#   BOUND   --max-error=M or --rmse=M
# The same script serves the first start and every restart.
#SBATCH --array=0-1
#SBATCH --time=30
#SBATCH --ckpt-signal=B:USR1
#SBATCH --ckpt-continue=10
set -euo pipefail

if (($# < 2)); then
    echo "usage: sbatch examples/lidar/add.sh ARCHIVE FOLDER..." >&2
    exit 2
fi
archive=$1
shift
first=${SLURM_ARRAY_TASK_MIN:-0} count=${SLURM_ARRAY_TASK_COUNT:-1}
if ((${SLURM_ARRAY_TASK_MAX:-0} - first + 1 != count)); then
    echo "give --array as one range, such as 0-7" >&2
    exit 2
fi
part=$((${SLURM_ARRAY_TASK_ID:-0} - first))/$count
export OMP_NUM_THREADS=1

# Each scan is durable once it is stored, so there is nothing more to save: a notice is answered
# by stopping, and meanwhile the planner is told how little work is at stake.
trap 'kill $(jobs -p) 2>/dev/null || true' EXIT
trap 'exit 0' USR1
while sleep 30; do touch "${MOORAGE_SAVED_FILE:-/dev/null}"; done &

for folder; do
    # A trap can interrupt `wait`, but not a command in the foreground.
    moorage lidar add "$archive" "$folder" "${BOUND:---max-error=0.15}" --part="$part" &
    wait $!
done
touch "${MOORAGE_FINISHED_FILE:-/dev/null}"
