"""Tools for jobs that serve language models with vLLM."""
