"""Which of a process's mappings are ours to place."""

import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from moorage.policies.tiers import Class

_MAPPING = re.compile(rb"^([0-9a-f]+)-([0-9a-f]+) r..(.) \w+ (\S+ \d+) *(.*)$", re.MULTILINE)
# The kernel's own, and those that the plugin sets. Any other is the user's.
_POLICIES = rb"[0-9a-f]+ (?:default|%b(?:weighted )?interleave=static:\S+)(?: |$)"
_LEAST_BYTES = 1 << 20
# numa_maps walks every page, and mmap() waits for it. These bound its share of the time.
_AFTER_CHANGE, _UNCHANGED, _UNCHANGED_S = 100, 2000, 20


class Mapping(NamedTuple):
    start: int
    end: int
    # The device and inode; empty for memory that only forks can share.
    file: bytes


class Mappings:
    def __init__(self, pid: int, is_holder: bool, kind: Class) -> None:
        self._pid, self._is_holder = pid, is_holder
        self._our_policy = re.compile(_POLICIES % (b"local|" * (kind in ("latency", "short"))))
        self._has_our_policy, self._policy_due_at = True, 0.0
        # The most processes that map a page of the mapping at each address.
        self.sharers: dict[int, int] = {}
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
        age_s = time.monotonic() - self._looked_at
        changed = any(each.start not in self._starts for each in found)
        if age_s > (
            self._cost_s * _AFTER_CHANGE
            if changed
            else max(_UNCHANGED_S, self._cost_s * _UNCHANGED)
        ):
            self._look(found)
        if self._is_holder:
            return found
        if time.monotonic() > self._policy_due_at:
            self._look_at_policy()
        if not self._has_our_policy:
            return []
        # A mapping that has grown has kept one end.
        return [m for m in found if self._starts.get(m.start, self._ends.get(m.end, False))]

    def _look(self, found: list[Mapping]) -> None:
        began = time.thread_time()
        lines = {int(line.split()[0], 16): line for line in self._read("numa_maps").splitlines()}
        self._looked_at, self._cost_s = time.monotonic(), time.thread_time() - began
        found = [each for each in found if each.start in lines]
        self.sharers = {each.start: _sharers(lines[each.start]) for each in found}
        self._starts = {each.start: self._is_ours(lines[each.start], each) for each in found}
        self._ends = {each.end: self._starts[each.start] for each in found}
        self.other_bytes = Counter()
        for start, line in lines.items():
            if not self._starts.get(start) and (size := re.search(rb"pagesize_kB=(\d+)$", line)):
                each = (int(size[1]) << 10) / _sharers(line)
                for node, count in re.findall(rb" N(\d+)=(\d+)", line):
                    self.other_bytes[int(node)] += round(int(count) * each)

    def _look_at_policy(self) -> None:
        """The first mapping shows the process's own policy. A short read walks only that one."""
        began = time.thread_time()
        fd = os.open(f"/proc/{self._pid}/numa_maps", os.O_RDONLY | os.O_CLOEXEC)
        try:
            self._has_our_policy = bool(self._our_policy.match(os.read(fd, 64)))
        finally:
            os.close(fd)
        self._policy_due_at = time.monotonic() + (time.thread_time() - began) * _AFTER_CHANGE

    def _is_ours(self, line: bytes, mapping: Mapping) -> bool:
        """Not hugetlbfs, whose pools are the site's, nor a file that other jobs may be using."""
        is_shared_file = mapping.file and _sharers(line) > 1
        return bool(self._our_policy.match(line)) and b" huge" not in line and not is_shared_file

    def _read(self, name: str) -> bytes:
        return Path(f"/proc/{self._pid}/{name}").read_bytes()


def _sharers(line: bytes) -> int:
    return int(found[1]) if (found := re.search(rb" mapmax=(\d+)", line)) else 1
