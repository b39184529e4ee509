"""Which layout of GPUs serves a model best: from its config.json to the lines that start it."""
