"""Lets `python -m moorage` stand for the `moorage` command."""

from moorage.cli.main import main

main()
