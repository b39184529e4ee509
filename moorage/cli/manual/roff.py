"""Writes text, and the Markdown that the manual uses, in the man macros."""

import re
from collections.abc import Iterator

_PLAIN = {
    "\\": r"\e",
    "-": r"\-",
    "'": r"\(aq",
    '"': r"\(dq",
    "`": r"\(ga",
    "~": r"\(ti",
    "^": r"\(ha",
}
_SPAN = re.compile(r"`([^`]+)`|\*\*(.+?)\*\*|\*(\w[^*]*)\*|\[([^\]]+)\]\([^)]+\)")
_ITEM = re.compile(r"(?m)^(-|\d+\.) ")


def escaped(text: str) -> str:
    """What is typed must come out as ASCII, to be copied and searched for."""
    return "".join(_PLAIN.get(c) or (c if c.isascii() else f"\\[u{ord(c):04X}]") for c in text)


def bold(text: str) -> str:
    return f"\\fB{escaped(text)}\\fR"


def italic(text: str) -> str:
    return f"\\fI{escaped(text)}\\fR"


def prose(markdown: str) -> str:
    """One line, which is never taken for a request."""
    return "\\&" + _spans(" ".join(markdown.split()))


def from_markdown(page: str) -> Iterator[str]:
    """Less its title."""
    for number, part in enumerate(re.split(r"(?m)^ *```.*\n", page)):
        if number % 2:
            lines = ("\\&" + escaped(line) for line in part.splitlines())
            yield from (".IP", ".EX", *lines, ".EE")
        else:
            for block in filter(str.strip, re.split(r"\n\s*\n", part)):
                yield from _block(block.strip())


def _block(block: str) -> Iterator[str]:
    if heading := re.fullmatch(r"(#+) (.*)", block):
        title = heading[2].replace("`", "")
        if heading[1] != "#":
            yield f".SH {escaped(title.upper())}" if heading[1] == "##" else f".SS {escaped(title)}"
    elif block.startswith("|"):
        yield from _table(block)
    elif _ITEM.match(block):
        parts = _ITEM.split(block)[1:]
        for mark, item in zip(parts[::2], parts[1::2], strict=True):
            yield from (".IP \\(bu 3" if mark == "-" else f".IP {mark} 3", prose(item))
    else:
        yield from (".PP", prose(block))


def _table(block: str) -> Iterator[str]:
    """A paragraph for each row, since long cells do not fit a terminal side by side."""
    headers, _, *rows = (
        [cell.strip().replace("\\|", "|") for cell in re.split(r"(?<!\\)\|", line)[1:-1]]
        for line in block.splitlines()
    )
    for first, *cells in rows:
        named = [(header, cell) for header, cell in zip(headers[1:], cells, strict=False) if cell]
        yield from (".TP", prose(first))
        for number, (header, cell) in enumerate(named):
            if number:
                yield ".br"
            is_bare = header == "meaning" or len(headers) == 2
            yield prose(cell if is_bare else f"{header[:1].upper()}{header[1:]}: {cell}")


def _spans(text: str) -> str:
    written, end = "", 0
    for span in _SPAN.finditer(text):
        code, strong, stressed, link = span.groups()
        written += escaped(text[end : span.start()])
        written += _spans(link) if link else italic(stressed) if stressed else bold(code or strong)
        end = span.end()
    return written + escaped(text[end:])
