"""`moorage demo`: one workload and one urgent job, under Moorage and under Slurm alone."""
