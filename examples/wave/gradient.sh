#!/bin/bash
# From the top of the checkout: sbatch examples/wave/gradient.sh --check
# With -m mpi4py, an error on one rank ends the others, which would wait for its halo for ever.
#SBATCH --time=10
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
OMP_NUM_THREADS=1 srun --mpi=pmix \
    python -m mpi4py examples/wave/gradient.py --history="history-$SLURM_JOB_ID" "$@"
