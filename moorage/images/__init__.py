"""Builds the runtime image and the workload image from the definitions in containers/."""
