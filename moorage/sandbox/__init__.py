"""A private real Slurm with Moorage installed, run from one folder."""
