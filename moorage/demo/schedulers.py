"""The two ways to make room for the urgent job: Moorage, and Slurm's own preemption."""

import time
from pathlib import Path
from typing import Protocol

from moorage import config
from moorage.demo.images import Images
from moorage.demo.queue import Queue
from moorage.demo.scene import Moment, Scene
from moorage.demo.whereabouts import Whereabouts
from moorage.demo.workload import DEADLINE_S, NODES, URGENT, Container
from moorage.protocol.questions import AskPlan, Quote, ask
from moorage.sandbox.cluster import Sandbox
from moorage.sandbox.files import PARTITION
from moorage.slurm import in_image
from moorage.slurm.actions import RELEASE_S, Actions

# The planner keeps its events, so watching it can be slow enough to stay out of its way.
_ASK_EVERY_S = 1


class Scheduler(Protocol):
    name: str
    title: str
    urgent_flags: tuple[str, ...]

    def up(self, folder: Path) -> Sandbox: ...

    def container(self, sandbox: Sandbox) -> Container | None: ...

    def attend(self, sandbox: Sandbox, queue: Queue, scene: Scene, *, now: bool = False) -> None:
        """Called at every look, to add to the scene. With `now`, nothing may be put off."""


class Moorage:
    name = "moorage"
    title = "Moorage"
    urgent_flags: tuple[str, ...] = (f"--urgent={DEADLINE_S}s",)

    def __init__(self, images: Images | None, whereabouts: Whereabouts) -> None:
        self._images, self._whereabouts = images, whereabouts
        self._asked_at = 0.0

    def up(self, folder: Path) -> Sandbox:
        image = self._images.runtime if self._images else None
        return Sandbox.up(folder, NODES, runtime_image=image)

    def container(self, sandbox: Sandbox) -> Container | None:
        return Container(flags=(f"--sif={self._images.workload}",)) if self._images else None

    def attend(self, sandbox: Sandbox, queue: Queue, scene: Scene, *, now: bool = False) -> None:
        if not now and time.monotonic() < self._asked_at + _ASK_EVERY_S:
            return
        if self._images:
            self._whereabouts.look_at_daemons(sandbox)
        if URGENT.name not in queue.entries:
            question = AskPlan(URGENT.nodes, DEADLINE_S)
            scene.quote = ask(config.load(sandbox.config_path), question, Quote)
        else:
            names = {entry.job.id: name for name, entry in queue.entries.items()}
            for event in sandbox.status().events:
                scene.add(Moment(event.time, names[event.job], event.text, in_handover=True))
        self._asked_at = time.monotonic()


class Slurm:
    name = "slurm"
    title = "Slurm alone"
    urgent_flags: tuple[str, ...] = ("--partition=urgent",)

    def __init__(self, images: Images | None) -> None:
        self._images = images
        self._preemptions: dict[str, int] = {}

    def up(self, folder: Path) -> Sandbox:
        nodes = "Nodes=ALL OverSubscribe=EXCLUSIVE"
        preemption = {
            "PreemptType": "preempt/partition_prio",
            "PreemptMode": "REQUEUE",
            f"PartitionName={PARTITION}": f"{nodes} Default=YES PriorityTier=1",
            "PartitionName=urgent": f"{nodes} PriorityTier=2 PreemptMode=OFF",
        }
        return Sandbox.up(folder, NODES, slurm_conf=preemption, with_moorage=False)

    def container(self, sandbox: Sandbox) -> Container | None:
        if not self._images:
            return None
        runtime = (in_image.find_runtime(), "--silent", "exec", "--no-privs")
        bind = in_image.mount(sandbox.folder.resolve())
        return Container(wrapper=(*runtime, *bind, str(self._images.workload)))

    def attend(self, sandbox: Sandbox, queue: Queue, scene: Scene, *, now: bool = False) -> None:
        urgent = queue.entries.get(URGENT.name)
        for name, entry in queue.entries.items():
            job = entry.job
            if job.restarts > self._preemptions.get(name, 0):
                self._preemptions[name] = job.restarts
                text = "has been preempted, without a notice; it is requeued"
                scene.add(Moment(time.time(), name, text, in_handover=True))
            # Slurm holds a requeued job for two minutes. It is let go as Moorage lets its own go.
            held = job.state == "PENDING" and (job.eligible_at or 0) > time.time() + RELEASE_S
            if held and urgent and urgent.log.attempts:
                Actions(queue.commands).start_after([job.id], RELEASE_S)
