"""The programs that the demo submits. They use only what any job may use."""
