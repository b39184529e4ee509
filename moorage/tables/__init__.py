"""What the readers of people's tables share: opening a file, and reading its cells."""
