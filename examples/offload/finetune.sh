#!/bin/bash
# From the top of the checkout: sbatch examples/offload/finetune.sh --check
# The same script serves the first start and every restart.
#SBATCH --time=30
#SBATCH --ckpt-dir=ckpt-%j
#SBATCH --ckpt-continue=3
python examples/offload/finetune.py "$@"
