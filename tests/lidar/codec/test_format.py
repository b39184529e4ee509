"""sample/ holds a generated scan as version 1 packs it, and its references, in centimetres."""

import hashlib
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from moorage.errors import BadInputError, MoorageError
from moorage.lidar import codec
from moorage.lidar.codec import header

SAMPLE = Path(__file__).with_name("sample")
DIGESTS = {
    "max": "13708f94f42c9a56f7ca3173ce7da6b3",
    "rmse": "439ec7465f2bc4cef7364edb8fd02b4f",
    "alone": "79002edf78bc2a25a73bc801a60aa3c6",
}


def sample(name="rmse"):
    return (SAMPLE / f"{name}.bin").read_bytes()


def references():
    return list(np.load(SAMPLE / "references.npy") / 100)


def signed(body):
    return body + zlib.crc32(body).to_bytes(4, "little")


@pytest.mark.parametrize("name", DIGESTS)
def test_version_1_decodes_to_the_same_bits_for_ever(name):
    decoded = codec.decode(sample(name), references())
    assert hashlib.sha256(decoded.astype("<f8").tobytes()).hexdigest()[:32] == DIGESTS[name]


def test_description_needs_no_reference():
    names = tuple(map(codec.fingerprint, references()))
    points = len(codec.decode(sample(), references()))
    tolerance = codec.Tolerance("rmse", 0.06)
    assert codec.describe(sample()) == codec.Description(1, tolerance, names, points)


def test_header_is_small():
    assert len(codec.encode([[0, 0, 0]], codec.Tolerance("max", 0.15)).data) <= 25


def test_every_changed_byte_and_every_cut_is_noticed():
    data = sample()
    for at in range(len(data)):
        changed = data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]
        for bad in (changed, data[:at]):
            with pytest.raises(MoorageError, match="damaged"):
                codec.decode(bad, [])


def test_another_kind_of_file_is_named_as_such():
    with pytest.raises(BadInputError, match="not a packed scan"):
        codec.describe(b"ply\nformat ascii 1.0\n")


def test_a_newer_version_asks_for_a_newer_moorage():
    data = signed(sample()[:3] + b"\2" + sample()[4:-4])
    with pytest.raises(MoorageError, match=r"scan has format version 2.*newer Moorage"):
        codec.describe(data)


@pytest.mark.parametrize(
    "change",
    [
        {"points": 1 << 30},
        {"points": 1 << 50},
        {"points": -1},
        {"points": 3},
        {"depth": 48, "points": 1 << 30},
        {"depth": 200},
        {"step_m": 0.0},
        {"step_m": np.nan},
        {"centre": (1 << 60, 0, 0)},
        {"references": (header.Placement("00" * 8, (0, 0, 0, 0), (0, 0, 0)),)},
    ],
    ids=lambda change: "-".join(change),
)
def test_a_false_header_with_a_true_checksum_is_refused(change):
    head, cells = header.read(sample("alone"))
    with pytest.raises(MoorageError, match="damaged"):
        codec.decode(header.write(replace(head, **change), cells))


def test_a_reference_placed_out_of_reach_is_not_read_out_of_bounds():
    # test_compiled.py runs this with every index checked.
    head, cells = header.read(sample())
    far = tuple(replace(each, anchor=(1 << 40, 0, 0)) for each in head.references)
    with pytest.raises(MoorageError, match="damaged"):
        codec.decode(header.write(replace(head, references=far), cells), references())


def test_false_cells_with_a_true_checksum_are_refused():
    head, cells = header.read(sample("alone"))
    rng = np.random.default_rng(0)
    noise = [rng.bytes(len(cells)) for _ in range(10)]
    for bad in (b"", cells[:-9], cells + b"\0", bytes(len(cells)), b"\xff" * len(cells), *noise):
        with pytest.raises(MoorageError, match="damaged"):
            codec.decode(header.write(head, bad))
