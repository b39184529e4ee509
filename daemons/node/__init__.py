"""The node daemon: one a node, as root."""
