"""Shared GPUs as the planner sees them: what pairs do, and where waiting jobs should start."""
