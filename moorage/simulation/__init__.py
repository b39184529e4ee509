"""Job logs, and their replay under each policy."""
