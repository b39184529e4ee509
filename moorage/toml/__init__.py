"""Reads a TOML file into Structs, and words every fault in it for the person who typed it."""
