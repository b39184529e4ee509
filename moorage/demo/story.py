"""The demo from start to end: the workload under each scheduler, then unbroken."""

import time
from collections.abc import Callable, Collection
from pathlib import Path

from moorage.demo import images, report, requirements, workload
from moorage.demo.cleanup import Cleanup
from moorage.demo.queue import Queue
from moorage.demo.report import Outcome, Report
from moorage.demo.scene import Moment, Scene
from moorage.demo.schedulers import Moorage, Scheduler, Slurm
from moorage.demo.views import View
from moorage.demo.whereabouts import Whereabouts
from moorage.demo.workload import BACKFILL, BATCH, URGENT, URGENT_AT_STEP
from moorage.errors import MoorageError
from moorage.sandbox.cluster import Sandbox

_LOOK_S = 0.2


def tell(folder: Path | None, view: View, wanted: images.Wanted | None = None) -> None:
    """Raises if a check fails, once the figures are out."""
    if wanted:
        requirements.check_slurm()
    else:
        requirements.check()
    cleanup, whereabouts = Cleanup(), Whereabouts()
    with cleanup.workspace(folder) as root:
        used = images.obtain(wanted) if wanted else None
        ready = images.runnable(used, root) if used else None
        began = time.monotonic()
        moorage, slurm = Moorage(ready, whereabouts), Slurm(ready)
        view.introduce()
        first = Scene(f"1 of 3: under {moorage.title}")
        with cleanup.sandbox(root / moorage.name), view.watching(first):
            ours = _play(moorage, moorage.up(root / moorage.name), first, view, whereabouts)

        with cleanup.sandbox(root / slurm.name):
            second = Scene(f"2 of 3: under {slurm.title}")
            with view.watching(second):
                sandbox = slurm.up(root / slurm.name)
                theirs = _play(slurm, sandbox, second, view, whereabouts)

            third = Scene("3 of 3: every victim again, unbroken and unpaced")
            with view.watching(third):
                victims = {victim.name for victim in ours.victims + theirs.victims}
                unbroken = _run_unbroken(victims, slurm, sandbox, third, view, whereabouts)

        checks = report.checks(ours, theirs, unbroken)
        checks += (whereabouts.check(),) if used else ()
        failed = [check.detail for check in checks if not check.passed]
        view.conclude(
            Report(
                passed=not failed,
                checks=checks,
                deadline_s=workload.DEADLINE_S,
                plan=first.quote,
                moorage=ours,
                slurm=theirs,
                unbroken=unbroken,
                wall_s=round(time.monotonic() - began, 1),
                images={kind: str(path) for kind, path in vars(used).items()} if used else None,
            )
        )
        if failed:
            raise MoorageError(f"the demo failed: {'; '.join(failed)}")


def _play(
    scheduler: Scheduler, sandbox: Sandbox, scene: Scene, view: View, whereabouts: Whereabouts
) -> Outcome:
    queue = Queue(sandbox, "jobs", scheduler.container(sandbox))
    requirements.check_launcher(sandbox.environment())
    scene.nodes, scene.entries = sandbox.layout.nodes, queue.entries

    def follow(until: Callable[[], bool]) -> None:
        _follow(queue, scene, view, until, lambda: scheduler.attend(sandbox, queue, scene))

    def is_loaded() -> bool:
        attempts = (queue.entries[task.name].log.attempts for task in BATCH)
        return all(each and each[0].ready for each in attempts)

    for task in BATCH:
        queue.submit(task)
    follow(until=is_loaded)
    for task in BACKFILL:
        queue.submit(task)
    (queue.folder / workload.GATE).touch()
    follow(until=lambda: all(queue.entries[t.name].log.progress >= URGENT_AT_STEP for t in BATCH))

    scheduler.attend(sandbox, queue, scene, now=True)
    queue.submit(URGENT, scheduler.urgent_flags)
    command = " ".join(["sbatch", f"--nodes={URGENT.nodes}", *scheduler.urgent_flags])
    scene.add(Moment(queue.entries[URGENT.name].submitted_at, URGENT.name, command, True))
    follow(until=queue.is_done)
    whereabouts.read_jobs(queue)
    return report.outcome_of(queue)


def _run_unbroken(
    names: Collection[str],
    scheduler: Scheduler,
    sandbox: Sandbox,
    scene: Scene,
    view: View,
    whereabouts: Whereabouts,
) -> dict[str, str | None]:
    queue = Queue(sandbox, "unbroken", scheduler.container(sandbox))
    scene.nodes, scene.entries = sandbox.layout.nodes, queue.entries
    for task in BATCH + BACKFILL:
        if task.name in names:
            queue.submit(task, paced=False)
    _follow(queue, scene, view, until=queue.is_done)
    whereabouts.read_jobs(queue)
    return {name: entry.log.result for name, entry in queue.entries.items()}


def _follow(
    queue: Queue,
    scene: Scene,
    view: View,
    until: Callable[[], bool],
    attend: Callable[[], None] = lambda: None,
) -> None:
    while not until():
        time.sleep(_LOOK_S)
        queue.refresh()
        attend()
        scene.read_logs()
        view.show(scene)
