"""Drives, in a folder that many jobs may add to at once. docs/lidar-archive.md has the format.

No lock is used, since flock is absent or node-local on many shared file systems. Each file has one
writer, and nothing that has been stored is ever changed.
"""
