"""Stages users' images on the node: one copy of each, by digest, in a bounded cache."""
