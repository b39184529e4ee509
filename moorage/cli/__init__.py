"""The `moorage` command: one module a subcommand."""
