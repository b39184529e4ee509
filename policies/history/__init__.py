"""The decisions of a history: what to evict, touch, compress and lend."""
