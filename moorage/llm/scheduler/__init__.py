"""The class for vLLM's `--scheduler-cls`, which leaves all but admission to vLLM."""
