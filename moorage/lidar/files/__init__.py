"""Scans and poses in the files that people have."""
