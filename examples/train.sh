#!/bin/bash
# From the top of the checkout: sbatch --ckpt-dir=ckpt examples/train.sh
# The same script serves the first start and every restart.
#SBATCH --time=10
#SBATCH --ckpt-continue=3
OMP_NUM_THREADS=1 python examples/train.py
