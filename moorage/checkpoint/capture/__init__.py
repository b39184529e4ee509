"""The job's side of a save: from its own memory into the pool."""
