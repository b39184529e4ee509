"""Reading and changing Slurm's state, and the files that plug Moorage into it."""
