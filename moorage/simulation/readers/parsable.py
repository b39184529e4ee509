"""Parts sacct's parsable output into rows.

sacct quotes nothing, so a job's name or command can hold the delimiter or a line break. Such a row
is put together again from the columns whose form is known.
"""

import re
from collections.abc import Iterable, Iterator

from moorage.simulation.readers.columns import plain
from moorage.simulation.readers.header import Header, split

# A line's number, and its cells; for what cannot be made a row, the cells are too few or too many.
Row = tuple[int, list[str]]

_TEXT = re.compile(
    "jobname|name|(admin|system)?comment|submitline|workdir|constraints|container|extra|wckey|"
    "std(in|out|err)|reservation|mcslabel"
)
# Columns in which sacct itself writes these characters.
_ALSO_HOLD = {
    ",": re.compile(".*(tres|gres|licenses|flags|nodelist|partition).*"),
    " ": re.compile("state|nodelist|submit|eligible|start|end"),
}
_WORD = "|unknown|none|invalid|unlimited|partition_limit"
_FORMS = {
    r"\d[\w.+\[\]%,:-]*": "jobid jobidraw",
    rf"\d{{9,}}|.{{0,12}}\d:\d\d.{{0,22}}{_WORD}": "submit eligible start end",
    r"[\d.:-]+|invalid": "elapsed elapsedraw",
    rf"|[\d.:-]+{_WORD}": "timelimit timelimitraw cputime cputimeraw",
    r"[\d.-]+[km]?": "nnodes allocnodes ncpus alloccpus",
    r"|[\d.-]+[km]?": "reqnodes reqcpus ntasks priority uid gid",
    r"|\w*(unknown|block|cyclic|plane|arbitrary)\S*": "layout",
    r"[a-z_]{4,}( by \d+)?": "state",
    r"|\d+:\d+": "exitcode derivedexitcode",
    r"[^\[\]]*+(\[[^\[\]]*+\][^\[\]]*+)*+": "nodelist",
}
_FORM_OF = {
    name: re.compile(form, re.IGNORECASE)
    for form, names in _FORMS.items()
    for name in names.split()
}
# Past these a row is given up, so that one stray line cannot swallow the file or take long.
_MOST_SPARE_CELLS = 500
_MOST_LINES = 2000


class _Layout:
    def __init__(self, header: Header) -> None:
        names = [plain(name) for name in header.names]
        self.width, self.delimiter = len(names), header.delimiter
        self.text = [bool(_TEXT.fullmatch(name)) for name in names]
        self._ids = [at for at, name in enumerate(names) if name == "jobid"]
        self._forms = [_FORM_OF.get(name) for name in names]
        also = _ALSO_HOLD.get(header.delimiter)
        self._stretches = [
            text or bool(also and also.fullmatch(name))
            for text, name in zip(self.text, names, strict=True)
        ]
        # Each run of columns begins with one that can hold the delimiter, except maybe the first.
        starts = sorted({0, *(at for at, does in enumerate(self._stretches) if does)})
        self._runs = list(zip(starts, [*starts[1:], self.width], strict=True))

    def fit(self, cells: list[str]) -> list[str] | None:
        """The row, with the spare cells given back to the columns that they came from."""
        if len(cells) < self.width:
            return None
        if len(cells) == self.width:
            return cells if self._holds(cells, 0, self.width, 0) else None
        return self._align(cells) or (None if cells[-1] else self._align(cells[:-1]))

    def resembles_row(self, cells: list[str]) -> bool:
        """As does one with a damaged value, or with dates that are spelled another way."""
        if len(cells) != self.width:
            return False
        typed = [at for at, form in enumerate(self._forms) if form]
        holding = [self._holds(cells, at, at + 1, 0) for at in typed]
        return 2 * sum(holding) >= len(typed) and all(
            self._holds(cells, at, at + 1, 0) for at in self._ids
        )

    def continues_row(self, cells: list[str]) -> bool:
        """Whether these are a further line of a row's last column, rather than a damaged row."""
        if not self.text[-1] or len(cells) >= self.width:
            return False
        whole = len(cells) - 1
        return not (whole > 1 and any(self._forms[:whole]) and self._holds(cells, 0, whole, 0))

    def is_open(self, cells: list[str]) -> bool:
        """Whether these can be the start of a row that breaks off inside a text."""
        if not any(self.text[: len(cells)]):
            return False
        return self._holds(cells, 0, self._stretches.index(True), 0)

    def _holds(self, cells: list[str], start: int, stop: int, shift: int) -> bool:
        for form, cell in zip(self._forms[start:stop], cells[start + shift :], strict=False):
            if form and not form.fullmatch(cell.strip(' "')):
                return False
        return True

    def _align(self, cells: list[str]) -> list[str] | None:
        """As a wildcard is matched: each run at the first place where its known forms hold."""
        spare, shift = len(cells) - self.width, 0
        if not 0 <= spare <= _MOST_SPARE_CELLS:
            return None
        row: list[str] = []
        for start, stop in self._runs:
            most = spare if self._stretches[start] else shift
            for tried in range(spare if stop == self.width else shift, most + 1):
                first = self.delimiter.join(cells[start + shift : start + tried + 1])
                form = self._forms[start]
                if (form is None or form.fullmatch(first.strip(' "'))) and self._holds(
                    cells, start + 1, stop, tried
                ):
                    row += [first, *cells[start + 1 + tried : stop + tried]]
                    shift = tried
                    break
            else:
                return None
        return row


def rows(lines: Iterable[tuple[int, str]], header: Header) -> Iterator[Row]:
    layout = _Layout(header)
    width, delimiter = layout.width, header.delimiter
    # The row that is being put together, and its first line alone.
    pending: list[str] = []
    first: Row = (0, [])
    after_row = False
    for number, line in lines:
        line = line.rstrip("\n")
        # A spreadsheet quotes cells, but a quote in sacct's own output means nothing.
        cells = quoted = split(line, delimiter)
        row = layout.fit(quoted)
        if row is None and '"' in line:
            cells = line.split(delimiter)
            row = layout.fit(cells)
        if len(quoted) == width + header.unnamed:
            quoted = quoted[:width]
        # Two lines that are each as wide as a row are two rows, however oddly they are spelled.
        apart = len(first[1]) == len(quoted) == width or number - first[0] >= _MOST_LINES
        if pending and row is None and not apart:
            pending[-1:] = [f"{pending[-1]}\n{cells[0]}", *cells[1:]]
            if len(cells) > 1 and (joined := layout.fit(pending)):
                yield first[0], joined
                pending, after_row = [], True
                continue
            if not layout.resembles_row(quoted):
                continue
        if pending:
            yield first
            pending = []
        if row is not None:
            yield number, row
            after_row = True
        elif layout.is_open(cells):
            first, pending = (number, quoted), list(cells)
        elif not (after_row and layout.continues_row(quoted)):
            yield number, quoted
            after_row = len(quoted) == width
    if pending:
        yield first
