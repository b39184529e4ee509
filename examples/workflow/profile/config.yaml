executor: slurm
jobs: 100

# Exactly one party restarts a preempted job. Slurm requeues it under its own id, and Snakemake, which
# sees it pending again, waits. A retry would be a new job, with no checkpoint.
slurm-requeue: true
retries: 0

# squeue works without slurmdbd. Snakemake turns to sacct unless MinJobAge is three times its first wait.
slurm-status-command: squeue
slurm-logdir: logs
slurm-keep-successful-logs: true

# Snakemake starts the container itself: with --sif, Snakemake and srun would have to be in the image.
# /run has the node daemon's socket and the job's notices.
software-deployment-method: apptainer
apptainer-args: "--no-privs --bind /run"

default-resources:
  runtime: 30
  mem_mb: 1000
  slurm_extra: "'--open-mode=append'"

# %j stays the same through a requeue, and a new run of the rule starts afresh.
set-resources:
  member:
    slurm_extra: "'--ckpt-dir=ckpt/%j'"
