"""Drives vLLM's own scheduler with a trace, in modelled time and without a model."""
