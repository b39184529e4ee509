"""`moorage rehearse`: time a notice and a save without evicting."""

from typing import Annotated

import typer

from moorage import config
from moorage.cli.output import ConfigOption, JsonFlag, print_json
from moorage.cli.status import JobArgument, job_id
from moorage.errors import BadInputError
from moorage.protocol.questions import AskRehearse, Rehearsed, ask
from moorage.units import parse_time_s, printable

_MAX_WITHIN_S = 1e9


def rehearse(
    job: JobArgument,
    within: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How long to wait, if less than the site gives a save."),
    ] = None,
    config_path: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time a notice and a save of a running job, which then goes on. Exits 1 if it cannot."""
    question = AskRehearse(job_id(job), None if within is None else _within_s(within))
    site = config.load(config_path)
    answer = ask(site, question, Rehearsed, takes_s=question.within_s or site.saves.max_time)
    if as_json:
        print_json(answer)
    else:
        print(f"Job {answer.job}: {answer.summary}.")


def _within_s(text: str) -> float:
    try:
        within_s = parse_time_s(text)
    except BadInputError as error:
        raise BadInputError(f"--within={error}") from None
    if not within_s:
        raise BadInputError(f"--within={printable(text)}: no time at all; write 90s or 5m")
    return min(within_s, _MAX_WITHIN_S)
