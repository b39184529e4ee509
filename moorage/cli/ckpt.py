"""`moorage ckpt`: list, verify and export checkpoints. It only reads them."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.output import JsonFlag, print_json, print_table
from moorage.errors import BadInputError, CheckpointError
from moorage.units import format_count, format_size, printable

# The engine is imported late, since numpy would slow `moorage --help`.
if TYPE_CHECKING:
    from moorage.checkpoint.survey import Finding, Scope

app = typer.Typer(help="Look after checkpoints.", no_args_is_help=True)

DirectoryArgument = Annotated[
    str, typer.Argument(metavar="DIR", help="A folder of checkpoints, or one checkpoint in it.")
]
StepOption = Annotated[int | None, typer.Option(metavar="N", help="Only that of this step.")]

_MOST_NAMES = 5


@app.command("list")
def list_checkpoints(directory: DirectoryArgument, as_json: JsonFlag = False) -> None:
    """List checkpoints, newest first. Exits 1 if a manifest or a file's size is wrong."""
    from moorage.checkpoint.survey import Scope, survey

    scope = Scope.of(directory)
    _report(scope, [*survey(scope, every_byte=False)], as_json)


@app.command()
def verify(
    directory: DirectoryArgument, step: StepOption = None, as_json: JsonFlag = False
) -> None:
    """Check every byte of each checkpoint. Exits 1 if one is damaged, or there is none."""
    from moorage.checkpoint.survey import Scope, survey

    scope = Scope.of(directory)
    _check_step(scope, step)
    findings = [*survey(scope, step, every_byte=True)]
    # One without a manifest may be the step that was asked for, unless another is.
    findings = [each for each in findings if step in (None, each.step)] or findings
    _report(scope, findings, as_json)
    if not findings:
        raise typer.Exit(1)


@app.command()
def export(
    directory: DirectoryArgument,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="NAME.safetensors, or NAME.pt for torch.load.")
    ],
    key: Annotated[
        str | None, typer.Option(metavar="PATH", help="Only this part, such as model or a/b.")
    ] = None,
    step: StepOption = None,
    rank: Annotated[
        int | None, typer.Option(metavar="N", help="Whose values to take where ranks differ.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace FILE if it exists.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write the newest whole checkpoint as one file, with sharded arrays put together."""
    from moorage.checkpoint.export import export as export_file
    from moorage.checkpoint.survey import Scope

    scope = Scope.of(directory)
    _check_step(scope, step)
    try:
        done = export_file(scope, file, step=step, key=key, rank=rank, force=force)
    except CheckpointError as error:
        raise CheckpointError(printable(str(error), 4000)) from None
    if as_json:
        print_json(done)
        return
    print(
        f"Wrote step {done.step} to {printable(file, 1000)}: "
        f"{format_count(done.tensors, 'tensor')}, {format_size(done.size_bytes)}."
    )
    if done.left_out:
        print(f"Left out, as safetensors holds only arrays: {_some(done.left_out)}.")
    if done.differed:
        print(f"Taken from the lowest rank, as ranks differ (see --rank): {_some(done.differed)}.")


def _check_step(scope: "Scope", step: int | None) -> None:
    from moorage.checkpoint.survey import survey

    if step is not None:
        steps = {finding.step for finding in survey(scope, every_byte=False)}
        if steps and steps.isdisjoint({step, None}):
            held = ", ".join(map(str, sorted(each or 0 for each in steps)))
            raise BadInputError(f"--step={step}: no checkpoint has that step; there are {held}")


def _report(scope: "Scope", findings: "list[Finding]", as_json: bool) -> None:
    directory = printable(scope.directory, 1000)
    if as_json:
        named = scope.directory.encode(errors="replace").decode()
        print_json({"directory": named, "checkpoints": findings})
    elif not findings:
        print(f"{directory} has no checkpoint.")
    else:
        headers = "checkpoint", "step", "captured", "ranks", "size", "status"
        print_table(directory, headers, map(_row, findings))
        for finding in findings:
            for fault in finding.faults:
                print(f"{finding.name}: {printable(fault, 1000)}")
    if any(finding.faults for finding in findings):
        raise typer.Exit(1)


def _row(finding: "Finding") -> tuple[object, ...]:
    if finding.size_bytes is None:
        return finding.name, "", "", "", "", finding.status
    captured = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(finding.captured_at))
    size = format_size(finding.size_bytes)
    return finding.name, finding.step, captured, finding.ranks, size, finding.status


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(printable(name or "the state") for name in names[:_MOST_NAMES]) + more
