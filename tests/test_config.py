import re

import msgspec
import pytest

from moorage import config
from moorage.errors import BadInputError
from tests.support import ROOT


def load(tmp_path, content):
    path = tmp_path / "moorage.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return config.load(path)


def test_empty_file_evicts_nobody(tmp_path):
    site = load(tmp_path, "")

    assert (site.preemption.mode, site.urgent, site.victims.partitions) == ("observe", (), ())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_times_and_sizes_are_read_as_people_type_them(tmp_path, encoding):
    text = '[victims]\r\nmin_run_time = "1:30:00"\r\n[node]\r\npool = "1.5 GiB"\r\n'
    site = load(tmp_path, text.encode(encoding))

    assert (site.victims.min_run_time, site.node.pool) == (5400, 3 << 29)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[victims]\nmin_runtime = 0", "victims: contains unknown key `min_runtime`"),
        ("[victims]\nmin_run_time = 300", "victims.min_run_time: 300: give a unit"),
        ('[victims]\npartitions = "batch"', "victims.partitions: Expected `array`"),
        ('[preemption]\nmode = "on"', "preemption.mode: must be off, observe or enforce, not 'on'"),
        ('[preemption]\nlease = "5m"', "preemption: lease must be from 5s to 60s"),
        ('[node]\npool = "lots"', "node.pool: lots: not a size"),
        ('[flush_behind]\nrate = "0"', "flush_behind: rate must be above zero"),
        ('[flush_behind]\nmode = "enforce"\nmemory = "1G"', "memory must hold a node.pool"),
        ("[[urgent]]\nmax_nodes = 4", "urgent[0]: name users, accounts or qos"),
        ('[[urgent]]\nusers = ["ana"]', "urgent[0]: missing key `max_nodes`"),
        ("[planner", "line 1|end of document"),
        ("[planner]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_fault_is_named_with_its_file_and_key(tmp_path, content, message):
    pattern = "|".join(map(re.escape, message.split("|")))
    with pytest.raises(BadInputError, match=f"moorage.toml: .*({pattern})"):
        load(tmp_path, content)


def test_example_site_loads_and_the_manual_lists_every_key():
    assert config.load(ROOT / "site_configs" / "moorage.toml").urgent
    manual = (ROOT / "docs" / "configuration.md").read_text()
    for section in msgspec.structs.fields(config.Config):
        kind = config.Urgent if section.name == "urgent" else section.type
        for key in kind.__struct_fields__:
            assert f"`{section.name}.{key}`" in manual
