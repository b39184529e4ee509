"""Loops that observe, ask a policy and act."""
