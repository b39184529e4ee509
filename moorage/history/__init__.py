"""`moorage.History`: many snapshots, written and read back through a cache of several levels."""
