"""A build's scratch folder, its log, and the programs that it runs."""

import collections
import contextlib
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from moorage.errors import BadInputError, MoorageError
from moorage.units import printable

_STEP, _FAULT = "moorage-step: ", "moorage-fault: "
_COMPLAINT = re.compile(r"E: |ERROR|FATAL|\w*Error: |tar: |.*No space left")
_STOP_S = 20
# These would reach into the build: the caller's binds, variables and Python.
_FOREIGN = re.compile(r"(APPTAINER|SINGULARITY)(ENV_|_BIND|_MOUNT|_NV)|PYTHON")


class StepError(MoorageError):
    """A program of the build failed."""


class Workshop:
    def __init__(self, folder: Path, log: TextIO, tell: Callable[[str], None]) -> None:
        self.folder, self.tell, self._log = folder, tell, log
        (folder / "tmp").mkdir()
        scratch = dict.fromkeys(
            ("TMPDIR", "APPTAINER_TMPDIR", "SINGULARITY_TMPDIR"), folder / "tmp"
        )
        self._environment = {k: v for k, v in os.environ.items() if not _FOREIGN.match(k)}
        self._environment |= {name: str(path) for name, path in scratch.items()}

    def run(self, doing: str, argv: Sequence[str | Path]) -> str:
        """Returns its last line."""
        print("$", shlex.join(map(str, argv)), file=self._log, flush=True)
        last, fault = "", None
        complaints: collections.deque[str] = collections.deque(maxlen=4)
        with self._started(argv) as process:
            assert process.stdout
            for line in process.stdout:
                print(line, end="", file=self._log, flush=True)
                last = line.strip() or last
                if line.startswith(_STEP):
                    self.tell(last.removeprefix(_STEP))
                elif line.startswith(_FAULT):
                    fault = last.removeprefix(_FAULT)
                elif _COMPLAINT.match(line):
                    complaints.append(" ".join(line.split()))
        if process.returncode:
            said = [fault] if fault else list(complaints) or [last]
            lines = "".join(f"\n  {printable(line, 400)}" for line in said)
            raise StepError(f"could not {doing}:{lines}")
        return last

    @contextlib.contextmanager
    def _started(self, argv: Sequence[str | Path]) -> Iterator["subprocess.Popen[str]"]:
        try:
            process = subprocess.Popen(
                argv,
                cwd=self.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                umask=0o022,
                start_new_session=True,
            )
        except OSError as error:
            raise MoorageError(f"cannot run {argv[0]}: {error.strerror}") from None
        with process:
            try:
                yield process
            except BaseException:
                _stop(process)
                raise


def _stop(process: "subprocess.Popen[str]") -> None:
    """Its output ends only when all that it started has ended."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_STOP_S)
            return


@contextlib.contextmanager
def opened(tell: Callable[[str], None], *, verbose: bool) -> Iterator[Workshop]:
    """Nothing is left afterwards, but for the log of a step that failed."""
    parent = os.environ.get("APPTAINER_TMPDIR") or os.environ.get("SINGULARITY_TMPDIR")
    try:
        scratch = tempfile.TemporaryDirectory("", "moorage-build-", parent, True)
    except OSError as error:
        raise BadInputError(f"{parent}: no place to build in: {error.strerror}") from None
    with scratch as name:
        folder = Path(name).absolute()
        # mmdebstrap may work as one of the user's subordinate ids.
        folder.chmod(0o711)
        path = folder / "log"
        path.touch(0o600)
        with path.open("w") as log:
            try:
                yield Workshop(folder, sys.stderr if verbose else log, tell)
            except StepError as error:
                if verbose:
                    raise
                kept = path.rename(f"{folder}.log")
                raise MoorageError(f"{error}\nThe whole log is in {kept}") from None
