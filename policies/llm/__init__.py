"""The decisions of a server of language models: what its KV cache holds, and whom it admits."""
