"""Shared GPUs: watches their tenants, holds each to its share, and lends what is left."""
