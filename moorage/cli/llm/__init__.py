"""`moorage llm`: each of its commands has a module."""

import typer

from moorage.cli.llm import advise, profile, replay, search

app = typer.Typer(
    help="Size, tune and profile vLLM servers, and search a model's reasoning.",
    no_args_is_help=True,
)
app.command()(advise.advise)
app.command()(profile.profile)
app.command()(replay.replay)
app.command()(search.search)
