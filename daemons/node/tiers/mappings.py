"""Which of a process's mappings are ours to place."""

import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) r..(.) \w+ (\S+ \d+) *(.*)$", re.MULTILINE)
# The kernel's own, and those that the plugin sets. Any other is the user's.
_OUR_POLICY = re.compile(rb"[0-9a-f]+ (?:default|local|(?:weighted )?interleave=static:\S+)(?: |$)")
_LEAST_BYTES = 1 << 20
# numa_maps walks every page, and mmap() waits for it. These bound its share of the time.
_AFTER_CHANGE, _UNCHANGED, _UNCHANGED_S = 100, 2000, 20


class Mapping(NamedTuple):
    start: int
    end: int
    # The device and inode; empty for memory that only forks can share.
    file: bytes


class Mappings:
    def __init__(self, pid: int, is_holder: bool) -> None:
        self._pid, self._is_holder = pid, is_holder
        # Whether the mapping that began or ended at each address was ours, when last looked at.
        self._starts: dict[int, bool] = {}
        self._ends: dict[int, bool] = {}
        self._looked_at, self._cost_s = -float(_UNCHANGED_S), 0.0
        # Of all else that it maps, for a step that has no cgroup to count it.
        self.other_bytes: Counter[int] = Counter()

    def ours(self) -> list[Mapping]:
        found = []
        for start, end, shared, file, name in _MAPPING.findall(self._read("maps")):
            mapping = Mapping(int(start, 16), int(end, 16), b"" if file.endswith(b" 0") else file)
            # A holder's own Python is not the job's.
            wanted = shared == b"s" if self._is_holder else not name.startswith(b"[v")
            if wanted and mapping.end - mapping.start >= _LEAST_BYTES:
                found.append(mapping)
        if self._is_holder:
            return found
        age_s = time.monotonic() - self._looked_at
        changed = any(each.start not in self._starts for each in found)
        if age_s > (
            self._cost_s * _AFTER_CHANGE
            if changed
            else max(_UNCHANGED_S, self._cost_s * _UNCHANGED)
        ):
            self._look(found)
        elif not self._has_our_policy():
            return []
        # A mapping that has grown has kept one end.
        return [m for m in found if self._starts.get(m.start, self._ends.get(m.end, False))]

    def _look(self, found: list[Mapping]) -> None:
        began = time.thread_time()
        lines = {int(line.split()[0], 16): line for line in self._read("numa_maps").splitlines()}
        self._looked_at, self._cost_s = time.monotonic(), time.thread_time() - began
        self._starts = {m.start: _is_ours(lines[m.start], m) for m in found if m.start in lines}
        self._ends = {m.end: self._starts[m.start] for m in found if m.start in lines}
        self.other_bytes = Counter()
        for start, line in lines.items():
            if not self._starts.get(start) and (size := re.search(rb"pagesize_kB=(\d+)$", line)):
                sharers = re.search(rb" mapmax=(\d+)", line)
                each = (int(size[1]) << 10) / int(sharers[1] if sharers else 1)
                for node, count in re.findall(rb" N(\d+)=(\d+)", line):
                    self.other_bytes[int(node)] += round(int(count) * each)

    def _has_our_policy(self) -> bool:
        """The first mapping shows the process's own policy, and a short read walks no other."""
        fd = os.open(f"/proc/{self._pid}/numa_maps", os.O_RDONLY | os.O_CLOEXEC)
        try:
            return bool(_OUR_POLICY.match(os.read(fd, 64)))
        finally:
            os.close(fd)

    def _read(self, name: str) -> bytes:
        return Path(f"/proc/{self._pid}/{name}").read_bytes()


def _is_ours(line: bytes, mapping: Mapping) -> bool:
    """Not hugetlbfs, whose pools are the site's, nor a file that other jobs may be using."""
    is_shared_file = mapping.file and b" mapmax=" in line
    return bool(_OUR_POLICY.match(line)) and b" huge" not in line and not is_shared_file
