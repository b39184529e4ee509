"""Decisions on shared GPUs: limits, leases, turns, and which waiting job goes where."""
