#!/bin/bash
# In a copy of this folder: ./submit.sh IMAGE.sif [MEMBERS]
# Prints the id of the last job, which writes results/summary.json.
set -euo pipefail
image=${1:?usage: submit.sh IMAGE.sif [MEMBERS]} members=${2:-4}
if ! mkdir results; then
    echo "submit.sh: results/ is an earlier run's; once that has ended, move it away" >&2
    exit 2
fi
mkdir -p logs

# A preempted job is requeued under its own id and never counts as done, so afterok holds. If a stage
# fails, the later ones are cancelled.
submit() {
    sbatch --parsable --sif="$image" --requeue --open-mode=append --kill-on-invalid-dep=yes \
        --time=30 --output=logs/%x-%j.out "$@" | cut -d';' -f1
}

prepare=$(submit --job-name=prepare --wrap="python forecast.py prepare $members results/initial.npy")

ensemble=$(submit --job-name=member --dependency=afterok:"$prepare" --array=0-$((members - 1)) \
    --output=logs/%x-%a.out --ckpt-dir=ckpt/%A/%a \
    --wrap='n=$SLURM_ARRAY_TASK_ID; python forecast.py member $n results/initial.npy results/member-$n.npy')

submit --job-name=reduce --dependency=afterok:"$ensemble" \
    --wrap='python forecast.py reduce results/summary.json results/member-*.npy'
