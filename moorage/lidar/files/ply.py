"""PLY, as text or in either byte order. Only the vertices' x, y and z are read.

The usual library, plyfile, is under the GPL.
"""

import io
import re
import struct
from dataclasses import dataclass, field

import numpy as np

from moorage.errors import BadInputError
from moorage.lidar.files.rounding import as_float32
from moorage.units import printable

_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_CODES = {
    "char": "b", "int8": "b", "uchar": "B", "uint8": "B", "short": "h", "int16": "h",
    "ushort": "H", "uint16": "H", "int": "i", "int32": "i", "uint": "I", "uint32": "I",
    "int64": "q", "uint64": "Q", "float": "f", "float32": "f", "double": "d", "float64": "d",
}  # fmt: skip
_START = re.compile(rb"(?:\xef\xbb\xbf)?\s*ply\s", re.IGNORECASE)
_END = re.compile(rb"[\r\n][ \t]*end_header[ \t]*(?:\r\n|\n|\r|\Z)")


@dataclass(frozen=True)
class _Property:
    name: str
    code: str
    # A list starts with its length, of this type.
    length_code: str | None = None


@dataclass(frozen=True)
class _Element:
    name: str
    count: int
    properties: list[_Property] = field(default_factory=list)

    @property
    def has_lists(self) -> bool:
        return any(each.length_code for each in self.properties)


def read(data: bytes) -> np.ndarray:
    if not (start := _START.match(data)):
        raise BadInputError("it is no PLY file")
    if not (end := _END.search(data)):
        raise BadInputError("its header has no end; it is cut short or damaged")
    order, elements = _header(data[start.end() : end.start()])
    place = next((at for at, each in enumerate(elements) if each.name == "vertex"), None)
    names = (
        [] if place is None else [p.name for p in elements[place].properties if not p.length_code]
    )
    if place is None or not set("xyz") <= set(names):
        raise BadInputError("it has no vertex element with the properties x, y and z")
    body, vertices = memoryview(data)[end.end() :], elements[place]
    if not vertices.count:
        return np.empty((0, 3))
    try:
        if order:
            for element in elements[: place + 1]:
                columns, body = _binary(body, element, order)
            _check_rest(body, elements[place + 1 :], order)
        else:
            columns = _text(bytes(body), elements, place)
    except (ValueError, IndexError, OverflowError, struct.error) as error:
        raise BadInputError(
            f"its {vertices.count:,} vertices are cut short or damaged ({printable(str(error))})"
        ) from None
    return np.stack([columns[names.index(axis)] for axis in "xyz"], axis=1)


def _header(text: bytes) -> tuple[str, list[_Element]]:
    order, elements = None, list[_Element]()
    for line in (each.decode(errors="replace") for each in text.splitlines()):
        match line.lower().split():
            case [] | ["comment" | "obj_info", *_]:
                pass
            case ["format", form, _] if form in _ORDERS:
                order = _ORDERS[form]
            case ["element", name, count] if count.isdecimal() and len(count) < 19:
                elements.append(_Element(name, int(count)))
            case ["property", kind, *words] if elements and kind in _CODES and words:
                elements[-1].properties.append(_Property(" ".join(words), _CODES[kind]))
            case ["property", "list", size, kind, name] if elements and {size, kind} <= {*_CODES}:
                elements[-1].properties.append(_Property(name, _CODES[kind], _CODES[size]))
            case _:
                raise BadInputError(f"its header has a line that is not PLY: {printable(line)}")
    if order is None:
        raise BadInputError("its header names no format")
    return order, elements


def _binary(body: memoryview, element: _Element, order: str) -> tuple[list[np.ndarray], memoryview]:
    """A column for each property that is no list, and the rest of the body."""
    if not element.properties:
        return [], body
    if not element.has_lists:
        row = np.dtype([(str(at), order + p.code) for at, p in enumerate(element.properties)])
        table = np.frombuffer(body, row, element.count)
        return [table[name] for name in row.names or ()], body[table.nbytes :]
    values, at = [], 0
    for _ in range(element.count):
        for each in element.properties:
            code = order + (each.length_code or each.code)
            (value,) = struct.unpack_from(code, body, at)
            at += struct.calcsize(code)
            if each.length_code:
                at += abs(int(value)) * struct.calcsize(order + each.code)
            else:
                values.append(value)
    width = sum(not each.length_code for each in element.properties)
    return list(np.reshape(values, (element.count, width)).T), body[at:]


def _check_rest(body: memoryview, elements: list[_Element], order: str) -> None:
    """Bytes to spare mean a wrong count or type, and points would be lost in silence."""
    if any(each.count and each.has_lists for each in elements):
        return
    size = sum(e.count * struct.calcsize(order + p.code) for e in elements for p in e.properties)
    if spare := bytes(body[size:]).strip(b"\0 \r\n"):
        raise ValueError(f"the header leaves {len(spare):,} bytes unexplained")


def _text(body: bytes, elements: list[_Element], place: int) -> list[np.ndarray]:
    vertices, first = elements[place], sum(each.count for each in elements[:place])
    lines = [line for line in body.splitlines() if line.strip()]
    # More would mean that the header's count is wrong, and points would be dropped in silence.
    if len(lines) > (expected := sum(each.count for each in elements)):
        raise ValueError(f"the header counts {expected:,} lines, and there are {len(lines):,}")
    lines = lines[first : first + vertices.count]
    if len(lines) < vertices.count:
        raise ValueError(f"there are {len(lines):,}")
    if vertices.has_lists:
        lines = [_without_lists(line, vertices) for line in lines]
    table = np.loadtxt(io.BytesIO(b"\n".join(lines)), ndmin=2, comments=None)
    if table.shape[1] != (width := sum(not each.length_code for each in vertices.properties)):
        raise ValueError(f"each has {table.shape[1]} values, not {width}")
    return list(table.T)


def _without_lists(line: bytes, element: _Element) -> bytes:
    words, kept, at = line.split(), [], 0
    for each in element.properties:
        if each.length_code:
            at += int(words[at])
        else:
            kept.append(words[at])
        at += 1
    return b" ".join(kept)


def write(points: np.ndarray, slack_m: float) -> bytes:
    """Some viewers read only floats, so doubles are for where the bound needs them."""
    narrow = as_float32(points, slack_m)
    kind, rows = ("double", points.astype("<f8")) if narrow is None else ("float", narrow)
    lines = ["ply", "format binary_little_endian 1.0", f"element vertex {len(points)}"]
    lines += [*(f"property {kind} {axis}" for axis in "xyz"), "end_header\n"]
    return "\n".join(lines).encode() + rows.tobytes()
