import pytest

from moorage.errors import BadInputError
from moorage.units import (
    format_time,
    format_work,
    parse_rate_bytes,
    parse_size_bytes,
    parse_spelled_time_s,
    parse_time_s,
    printable,
)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        (" 1.5M ", 90),
        ("2d", 172800),
        ("5", 300),
        ("5:30", 330),
        ("1:30:00", 5400),
        ("1-2", 93600),
        ("1-2:03", 93780),
        ("1-2:03:04", 93784),
    ],
)
def test_times_are_read_with_units_or_as_slurm_reads_them(text, seconds):
    assert parse_time_s(text) == parse_spelled_time_s(text) == seconds


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("5 min", 300),
        ("1h 30m", 5400),
        ("1 Hour, and 2 mins.", 3720),
        ("500ms", 0.5),
        (".5 h", 1800),
    ],
)
def test_times_in_a_file_may_be_spelled_out(text, seconds):
    assert parse_spelled_time_s(text) == seconds


@pytest.mark.parametrize(
    "text", ["5 months", "1,5 h", "1 h 30", "min 5", "1 000 s", "9" * 400 + "s"]
)
def test_spelled_time_is_never_guessed_at(text):
    with pytest.raises(BadInputError, match="a time"):
        parse_spelled_time_s(text)


def test_rates_are_bytes_and_never_bits():
    assert {parse_rate_bytes(text) for text in ("2M", "2 MB/s", "2MiB / sec", "2mb/s")} == {2 << 20}
    for text in ("10 Gb/s", "10Gbps", "10 Gbit/s"):
        with pytest.raises(BadInputError, match="bits"):
            parse_rate_bytes(text)


@pytest.mark.parametrize("text", ["", "5x", "-5", "1.5", "m", "1:2:3:4", "1h30", "\u0665"])
def test_what_is_not_a_time_is_refused(text):
    with pytest.raises(BadInputError, match="not a time; write 90s"):
        parse_time_s(text)


@pytest.mark.parametrize(
    ("text", "size_bytes"),
    [
        ("100", 100),
        ("1k", 1024),
        ("512M", 512 << 20),
        ("1.5GiB", 3 << 29),
        ("2 TB", 2 << 40),
        ("8  Gigabytes", 8 << 30),
        (".5\xa0Gi", 1 << 29),
        ("1 mebibyte", 1 << 20),
    ],
)
def test_sizes_count_in_powers_of_1024(text, size_bytes):
    assert parse_size_bytes(text) == size_bytes


@pytest.mark.parametrize("text", ["", "G", "-1G", "1X", "1,5G", "9" * 400])
def test_what_is_not_a_size_is_refused(text):
    with pytest.raises(BadInputError, match="not a size"):
        parse_size_bytes(text)


def test_times_and_work_are_written_in_a_unit_that_suits_them():
    assert list(map(format_time, (0.42, 45, 720, 23400))) == ["0.4 s", "45 s", "12 min", "6.5 h"]
    assert list(map(format_work, (90, 45000))) == ["90 node-seconds", "12.5 node-hours"]


def test_other_peoples_text_becomes_one_short_line():
    assert printable("caf\xe9\n\x1b[2J") == "caf\xe9\\n\\x1b[2J"
    assert printable("abcdef", limit=3) == "abc..."
