"""The planner daemon: one a cluster, as SlurmUser."""
