std = "lua51"
max_line_length = 110
read_globals = { "slurm" }
globals = { "slurm_job_submit", "slurm_job_modify" }
