"""`moorage doctor`: checks this host and its cluster, and gives the fix for each finding."""

import socket
from collections import Counter
from typing import Annotated

import typer

from moorage.cli.install import Role
from moorage.cli.output import ConfigOption, JsonFlag, print_json
from moorage.errors import BadInputError
from moorage.units import format_count, parse_time_s, printable

_MAX_TIMEOUT_S = 3600


def doctor(
    role: Annotated[
        list[Role] | None,
        typer.Option(help="Check this part, and not those that the host is found to have."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option(envvar="SLURMD_NODENAME", help="The node's name in Slurm, if it has several."),
    ] = None,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long to wait for each program or daemon.")
    ] = "20s",
    quiet: Annotated[bool, typer.Option("--quiet", help="Print only warnings and errors.")] = False,
    config_path: ConfigOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check this host and its Slurm, and give each fix. Changes nothing. Exits 1 on an error."""
    from moorage.doctor.examination import examine
    from moorage.doctor.host import observe

    timeout_s = parse_time_s(timeout)
    if not 0 < timeout_s <= _MAX_TIMEOUT_S:
        raise BadInputError(f"--timeout={printable(timeout)}: must be above zero, and at most 1h")
    host = observe(config_path, [each.value for each in role or ()], name, timeout_s)
    findings = examine(host)
    levels = Counter(finding.level for finding in findings)
    if quiet:
        findings = [finding for finding in findings if finding.level in ("warning", "error")]
    if as_json:
        about = {"host": socket.gethostname(), "roles": host.roles, "healthy": not levels["error"]}
        print_json({**about, "findings": findings})
    else:
        for finding in findings:
            print(f"{finding.level:<8}{finding.check:<12}{finding.text}")
            if finding.fix:
                print(f"{'fix: ':>25}{finding.fix}")
        if not quiet:
            counts = (format_count(levels[level], level) for level in ("error", "warning"))
            print(f"\nChecked as {', '.join(host.roles)}: {', '.join(counts)}.")
    if levels["error"]:
        raise typer.Exit(1)
