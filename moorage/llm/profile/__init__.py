"""Profiles a server from its record: what it did, what bounds it, and what would help."""
