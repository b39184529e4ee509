"""The log that programs/take_turns.py writes."""

from collections import Counter

from tests.support import wait_for


class Transfers:
    def __init__(self, folder):
        self.path = folder / "transfers"
        self.path.touch()
        self.path.chmod(0o666)

    def events(self):
        lines = self.path.read_text().split("\n")[:-1]
        return [(int(pid), sign == "+") for pid, sign in map(str.split, lines)]

    def begun(self, pid):
        return self.events().count((pid, True))

    def wait_more(self, pid, count, timeout_s=60):
        goal = self.begun(pid) + count
        wait_for(lambda: self.begun(pid) >= goal, f"transfers of {pid}", timeout_s)

    def wait_turns(self, processes):
        """Until, from now on, that many processes have had eight turns in a row, one at a time."""
        self._wait(lambda turns: len(set(turns)) == processes and len(turns) >= 8, "turns")

    def wait_overlap(self):
        self._wait(lambda turns: not turns, "an overlap")

    def stop(self):
        self.path.with_name("stop").touch()

    def _wait(self, is_met, what):
        start = len(self.events())
        wait_for(lambda: any(map(is_met, _turns_since_overlap(self.events()[start:]))), what)


def _turns_since_overlap(events):
    """At the start of each transfer. A process's last two may run into the next one's turn."""
    inside, turns = Counter(), []
    for pid, begins in events:
        inside[pid] = max(0, inside[pid] + (1 if begins else -1))
        busy = [each for each, count in inside.items() if count > 2]
        if len(busy) > 1:
            turns = []
        elif begins and busy == [pid] and turns[-1:] != [pid]:
            turns.append(pid)
        if begins:
            yield turns
