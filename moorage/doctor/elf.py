"""Reads the Slurm version out of a plugin's file. Loading it would run its code."""

import struct

_DYNSYM = 11
_SYMBOL = b"plugin_version\0"


def slurm_version(content: bytes) -> str:
    """As 22.05.8. Raises ValueError for anything but a 64-bit Slurm plugin."""
    if not content.startswith(b"\x7fELF\x02"):
        raise ValueError("it is not a 64-bit shared library")
    try:
        number = _value(content, "<" if content[5] == 1 else ">")
    except (struct.error, IndexError, OverflowError):
        raise ValueError("it is cut short or damaged") from None
    return f"{number >> 16}.{number >> 8 & 0xFF:02}.{number & 0xFF}"


def _value(content: bytes, order: str) -> int:
    table_at, entry_size, count = struct.unpack_from(f"{order}40xQ10xHH", content)
    # Each as type, address, offset, size and link.
    sections = [
        struct.unpack_from(f"{order}4xI8xQQQI", content, table_at + number * entry_size)
        for number in range(count)
    ]
    for kind, _, offset, size, link in sections:
        symbols = content[offset : offset + size] if kind == _DYNSYM else b""
        for name_at, home, address in struct.iter_unpack(f"{order}I2xHQ8x", symbols):
            if home and content.startswith(_SYMBOL, sections[link][2] + name_at):
                _, start, start_at, _, _ = sections[home]
                return int(struct.unpack_from(f"{order}I", content, start_at + address - start)[0])
    raise ValueError("it has no plugin_version, so it is no Slurm plugin")
