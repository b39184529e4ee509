"""Shows the demo to whoever is there: a terminal, a pipe, or a program that wants JSON."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from rich.console import Console
from rich.live import Live

from moorage.demo import drawing
from moorage.demo.report import Report
from moorage.demo.scene import Moment, Scene


class View(Protocol):
    def introduce(self) -> None: ...

    def watching(self, scene: Scene) -> AbstractContextManager[None]: ...

    def show(self, scene: Scene) -> None: ...

    def conclude(self, report: Report) -> None: ...


class Terminal:
    """A frame that is redrawn in place, and stays on the screen when its run is over."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live = Live(console=console)

    def introduce(self) -> None:
        self._console.print(drawing.PREAMBLE, highlight=False)

    @contextlib.contextmanager
    def watching(self, scene: Scene) -> Iterator[None]:
        self._console.print()
        self._live = Live(console=self._console, auto_refresh=False)
        with self._live:
            self.show(scene)
            yield

    def show(self, scene: Scene) -> None:
        self._live.update(drawing.frame(scene, self._console.height), refresh=True)

    def conclude(self, report: Report) -> None:
        self._console.print(drawing.verdict(report))


class Lines:
    """A line for each event, with the seconds since its run began."""

    def __init__(self) -> None:
        self._shown: set[Moment] = set()
        self._plan_shown = False

    def introduce(self) -> None:
        print(drawing.PREAMBLE)

    @contextlib.contextmanager
    def watching(self, scene: Scene) -> Iterator[None]:
        print(f"\n{scene.title}", flush=True)
        yield

    def show(self, scene: Scene) -> None:
        if scene.quote and scene.urgent_at and not self._plan_shown:
            self._plan_shown = True
            print(*drawing.plan_lines(scene, scene.quote), sep="\n")
        for moment in sorted(scene.moments - self._shown):
            entry = scene.entries[moment.job]
            who = f"{moment.job} (job {entry.job.id})"
            print(f"{moment.time - scene.began_at:6.2f} s  {who}: {moment.text}", flush=True)
        self._shown |= scene.moments

    def conclude(self, report: Report) -> None:
        Console(width=100).print(drawing.verdict(report))


class Quiet:
    """Nothing but the report, handed to `deliver`."""

    def __init__(self, deliver: Callable[[Report], None]) -> None:
        self._deliver = deliver

    def introduce(self) -> None:
        pass

    def watching(self, scene: Scene) -> AbstractContextManager[None]:
        return contextlib.nullcontext()

    def show(self, scene: Scene) -> None:
        pass

    def conclude(self, report: Report) -> None:
        self._deliver(report)
