"""Puts the node daemon together, and keeps its view of the node's jobs fresh."""

import asyncio
import logging
from collections.abc import Callable
from pathlib import Path

from moorage.config import Config, uid_of
from moorage.daemons import audit
from moorage.daemons.node.flushers import Flushers
from moorage.daemons.node.gpus.server import Server as GpuServer
from moorage.daemons.node.gpus.service import Service as Gpus
from moorage.daemons.node.images.server import serve_images
from moorage.daemons.node.images.stager import Stager
from moorage.daemons.node.jobs import Jobs
from moorage.daemons.node.offload import Server as OffloadServer
from moorage.daemons.node.server import Server
from moorage.daemons.node.tiers.server import serve_tiers
from moorage.daemons.node.tiers.service import Service
from moorage.daemons.node.uplink import Uplink
from moorage.daemons.service import Hangups, announce_start, start_service
from moorage.daemons.site import NODE_RESTART_KEYS, Site
from moorage.protocol.offload import SOCKET_NAME as OFFLOAD_SOCKET

log = logging.getLogger(__name__)

# Exits and touched stamps send no message, so they are looked for.
_MARKED_POLL_S = 0.02
_FLUSH_POLL_S = 0.25
_CALM_POLL_S = 2
# After a restart, time for the running Checkpointers to call back before jobs are reported.
_CALL_BACK_S = 1


def run(load: Callable[[], Config], node: str) -> None:
    hangups = Hangups()
    audit.trail.sign("node", node)
    site = Site(load, NODE_RESTART_KEYS)
    run_dir = Path(site.config.node.run_dir.replace("%n", node))
    start_service(node, run_dir, 0o755)
    jobs_dir = run_dir / "jobs"
    jobs_dir.mkdir(exist_ok=True)
    # Users may enter their job's folder, and cannot list the others.
    jobs_dir.chmod(0o711)
    (run_dir / "flushers").mkdir(mode=0o700, exist_ok=True)
    asyncio.run(_serve(site, hangups, node, run_dir))


async def _serve(site: Site, hangups: Hangups, node: str, run_dir: Path) -> None:
    flushers = Flushers(site, run_dir / "flushers")
    jobs = Jobs(run_dir / "jobs", uid_of(site.config.cluster.slurmd_user), flushers)
    stager = Stager(site, node)
    tiers = Service(site, node, run_dir)
    gpus = Gpus(site, node, run_dir, jobs)
    uplink = Uplink(site, node, jobs, flushers, stager, tiers, gpus, run_dir / "off")
    offload = OffloadServer(site, node)
    gpus.changed = uplink.changed
    jobs.refresh()
    tiers.tend()

    def reload() -> None:
        if hangups.take():
            site.reload()
            offload.follow_mode()
            uplink.changed()

    async def tend_tiers() -> None:
        while True:
            await asyncio.sleep(_CALM_POLL_S)
            tiers.tend()

    asyncio.get_running_loop().add_reader(hangups, reload)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(Server(jobs, flushers, uplink).serve(run_dir / "node.sock"))
        tasks.create_task(serve_images(run_dir / "images.sock", stager, tiers.hold_image))
        tasks.create_task(serve_tiers(run_dir / "tiers.sock", tiers))
        tasks.create_task(GpuServer(gpus).serve(run_dir / "gpus.sock"))
        tasks.create_task(offload.serve(run_dir / OFFLOAD_SOCKET))
        tasks.create_task(gpus.run())
        tasks.create_task(tiers.placer.run())
        tasks.create_task(tend_tiers())
        # Lets them bind their sockets first.
        await asyncio.sleep(0)
        log.info("serving %s", run_dir)
        announce_start(site.config)
        await asyncio.sleep(_CALL_BACK_S if jobs.running else 0)
        tasks.create_task(uplink.run())
        while True:
            calm_s = _FLUSH_POLL_S if flushers.any_behind else _CALM_POLL_S
            await uplink.next_orders(_MARKED_POLL_S if jobs.marked else calm_s)
            jobs.refresh()
            flushers.tend(jobs.running, jobs.held)
            offload.follow_mode()
            audit.trail.tend()
            uplink.changed()
