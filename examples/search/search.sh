#!/bin/bash
# Compares the four strategies at four budgets. Each element of the array takes a share of the
# problems, and all write to one folder. From the top of the checkout:
#   sbatch --gpus=1 examples/search/search.sh PROBLEMS --model=NAME [moorage llm search's flags]
# Add --sif=IMAGE to sbatch's flags to run it in an image. From the environment:
#   RESULTS      the folder; submit again with the same one, and only what it lacks is done
#   STRATEGIES   as for --strategy
#   BUDGETS      as for --budget
#SBATCH --array=0-3
#SBATCH --time=60
#SBATCH --ckpt-signal=B:USR1
#SBATCH --ckpt-continue=10
set -euo pipefail

share=$((SLURM_ARRAY_TASK_ID - SLURM_ARRAY_TASK_MIN))
shares=$((SLURM_ARRAY_TASK_MAX - SLURM_ARRAY_TASK_MIN + 1))
if ((shares != SLURM_ARRAY_TASK_COUNT)); then
    echo "search.sh: give --array a range without gaps, or some problems would be left out" >&2
    exit 2
fi

# With exec it gets the notice itself: it ends the searches under way, begins no more, and exits.
exec moorage llm search --out="${RESULTS:-search-$SLURM_ARRAY_JOB_ID}" --shard="$share/$shares" \
    --strategy="${STRATEGIES:-all}" --budget="${BUDGETS:-3k,5k,7.5k,10k}" "$@"
