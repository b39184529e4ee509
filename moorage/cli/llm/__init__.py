"""`moorage llm`: each of its commands has a module."""

import typer

from moorage.cli.llm import advise, profile, replay

app = typer.Typer(help="Size, tune and profile jobs that serve with vLLM.", no_args_is_help=True)
app.command()(advise.advise)
app.command()(profile.profile)
app.command()(replay.replay)
