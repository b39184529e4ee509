"""Times a job's Checkpointers on this node, from a notice to their save.

No exit is guarded and no file is written, so nothing in the job but the library can tell.
"""

from moorage.daemons.node.client import Client
from moorage.protocol.cluster import Mark, Timing
from moorage.protocol.job import Notice, Progress, Withdrawn


class Rehearsal:
    def __init__(self, mark: Mark, now: float) -> None:
        self.mark = mark
        self._since = now
        # Each one's first word of its answer; later ones may be of later saves.
        self._answers: dict[Client, Progress | None] = {}

    def ask(self, client: Client) -> None:
        if client.is_library:
            mark = self.mark
            self._answers[client] = None
            client.send(
                Notice(mark.notice, mark.reason, mark.deadline, mark.expires_at, False, mark.text)
            )
            self.hear(client)

    def hear(self, client: Client) -> None:
        awaited = client in self._answers and self._answers[client] is None
        if awaited and client.progress.answered == self.mark.notice:
            self._answers[client] = client.progress

    def end(self) -> None:
        for client in self._answers:
            if client.connected:
                client.send(Withdrawn())

    def timing(self) -> Timing:
        answers = [answer for answer in self._answers.values() if answer]
        if not answers or len(answers) < len(self._answers):
            left = any(not c.connected for c, answer in self._answers.items() if answer is None)
            return Timing(self.mark.notice, broke_off=left)
        captured = [self._lag_s(a) + a.capture_s for a in answers if a.capture_s is not None]
        return Timing(
            self.mark.notice,
            captured_s=min(max(captured), 1e9) if len(captured) == len(answers) else None,
            durable_s=min(max(self._lag_s(a) + (a.save_s or 0) for a in answers), 1e9),
        )

    def _lag_s(self, answer: Progress) -> float:
        """Until the save began. A rank may hear of the notice from another node's first."""
        return max(0, (answer.durable_at or 0) - self._since)
