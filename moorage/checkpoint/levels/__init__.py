"""Copies nearer than the shared file system: memory, a node-local disk, and a partner node."""
