"""Puts Moorage on a host, and takes it off again."""
