"""Moorage: start urgent Slurm jobs on time without throwing batch work away."""
