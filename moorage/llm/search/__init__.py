"""`moorage llm search`: the strategies of `policies/reasoning`, run on a real model."""
