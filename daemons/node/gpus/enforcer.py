"""Holds each tenant to its limit, with the strongest means that the node has."""

import asyncio
import contextlib
import signal
from pathlib import Path

import psutil

from moorage.daemons import audit
from moorage.daemons.node.gpus import owners, wording
from moorage.daemons.node.gpus.nvml import Nvml, NvmlError, Reading
from moorage.daemons.node.gpus.tenant import Tenant
from moorage.daemons.site import Site
from moorage.policies.gpus.limits import judge
from moorage.protocol import gpu as wire
from moorage.protocol import mps
from moorage.protocol.cluster import Enforcement
from moorage.units import format_time

_HOOK = Path(__file__).parents[3] / "gpu" / "startup" / "sitecustomize.py"
# A CUDA context, which the driver counts and PyTorch's allocator does not.
_CONTEXT_BYTES = 512 << 20
_TERM_TO_KILL_S = 3
_PLANNER_S = 2
_WARN_AGAIN_S = 60


class Enforcer:
    def __init__(self, site: Site, nvml: Nvml, run_dir: Path) -> None:
        self._site, self._nvml, self._hook_dir = site, nvml, run_dir / "python"
        self._endings: set[asyncio.Task[None]] = set()

    @property
    def _enforces(self) -> bool:
        return self._site.config.gpus.mode == "enforce"

    def variables(self, tenant: Tenant, reading: Reading | None) -> dict[str, str]:
        """For a step that is starting."""
        terms, share_bytes = self._site.config.gpus, tenant.share.size_bytes
        found: dict[str, str] = {}
        wanted = terms.means if self._enforces and tenant.driver_bytes is None else ()
        tenant.use.means, tenant.use.cap_bytes = [], None
        # The site may need MPS whatever bounds the job, as for a GPU in exclusive mode.
        if terms.mps_dir and mps.is_running(terms.mps_dir):
            found |= {"CUDA_MPS_PIPE_DIRECTORY": terms.mps_dir, "MOORAGE_FLAG_MPS": "1"}
        if found and "mps" in wanted:
            # It is fixed when a process starts, so it must leave room for leases.
            cap_bytes = share_bytes + self._reserve_bytes(tenant, reading)
            tenant.use.means.append("mps")
            tenant.use.cap_bytes = cap_bytes
            found["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] = f"0={cap_bytes >> 20}M"
        if "allocator" in wanted and self._lay_hook():
            tenant.use.means.append("allocator")
            found |= {
                "PYTHONPATH": str(self._hook_dir),
                wire.ALLOCATOR_VARIABLE: str(max(share_bytes - _CONTEXT_BYTES, share_bytes // 4)),
            }
        tenant.enforcement = self._enforcement(tenant, reading is not None)
        return found | {wire.ENFORCEMENT_VARIABLE: tenant.enforcement}

    async def bound(self, tenant: Tenant, indices: list[int]) -> None:
        """Keeps the driver's limit up to date. It is set on every GPU, whichever the job finds."""
        wanted = self._enforces and "driver" in self._site.config.gpus.means
        size_bytes = tenant.limit_bytes if wanted else None
        is_due = size_bytes != tenant.driver_bytes or (not wanted and tenant.use.limited)
        if is_due and indices and not tenant.driver_refused:
            await self._tell_driver(tenant, indices, size_bytes)
        tenant.enforcement = self._enforcement(tenant, bool(indices))

    def watch(self, tenant: Tenant, encroaches: bool, elapsed_s: float, now: float) -> None:
        terms = self._site.config.gpus
        if tenant.judged_by != terms.mode:
            # A job that was only observed is owed its warning and its grace.
            tenant.judged_by, tenant.offence, tenant.warned_at = terms.mode, None, None
        before = tenant.offence
        is_over = terms.mode != "off" and tenant.used_bytes > tenant.limit_bytes
        tenant.offence = judge(before, is_over, encroaches, elapsed_s)
        if tenant.offence is None or tenant.is_ending or not is_over:
            return
        if before is None and now > (tenant.warned_at or -_WARN_AGAIN_S) + _WARN_AGAIN_S:
            tenant.warned_at = now
            threat = f"it is ended unless it frees memory within {format_time(terms.grace)}"
            threat += ", or sooner if a neighbour's share is short"
            outcome = threat if self._enforces else "its neighbours may fail"
            once = None if self._enforces else "over"
            tenant.say(f"this job uses {wording.excess(tenant)}; {outcome}", once)
            self._audit("warn-tenant", tenant, "done")
        elif tenant.offence.ends(terms.grace):
            self._audit("end-tenant", tenant, "done" if self._enforces else "observed")
            if self._enforces:
                tenant.is_ending = tenant.use.ended = True
                tenant.say(f"ending this job: it uses {wording.excess(tenant)}")
                task = asyncio.create_task(self._end(tenant))
                self._endings.add(task)
                task.add_done_callback(self._endings.discard)

    async def _end(self, tenant: Tenant) -> None:
        if (folder := self._site.config.gpus.mps_dir) and mps.is_running(folder):
            await mps.terminate(folder, list(tenant.used))
        # The planner ends a job of several nodes whole, before its script can see a task fail.
        await asyncio.sleep(_PLANNER_S * (tenant.steps[0].nodes > 1))
        seen: set[psutil.Process] = set()
        for number in (signal.SIGTERM, signal.SIGKILL):
            # Parents come first, so that a script does not go on to its next line.
            members = owners.members(tenant.steps, tenant.used)
            for process in (*members, *seen.difference(members)):
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
            seen.update(members)
            await asyncio.sleep(_TERM_TO_KILL_S)
        # An allocation lives on, and its next step starts with a clean slate.
        tenant.is_ending, tenant.offence, tenant.warned_at = False, None, None

    async def _tell_driver(self, tenant: Tenant, indices: list[int], size: int | None) -> None:
        if not (cgroup := owners.job_cgroup(tenant.steps)):
            return
        error = None
        try:
            await self._nvml.limit(indices, cgroup, size)
        except NvmlError as fault:
            # One that has a limit must be tried again, or a lease would never take effect.
            error, tenant.driver_refused = str(fault), not tenant.use.limited
        if error or (size is None) == tenant.use.limited:
            facts = {"job": str(tenant.job), "limit_bytes": size, "error": error}
            outcome: audit.Outcome = "failed" if error else "done"
            audit.record("limit-share", "gpus.means", outcome=outcome, fold=True, **facts)
        if not error:
            tenant.driver_bytes, tenant.use.limited = size, size is not None

    def _enforcement(self, tenant: Tenant, is_watched: bool) -> Enforcement:
        if tenant.use.limited:
            return "driver"
        if tenant.use.means:
            return "mps" if "mps" in tenant.use.means else "allocator"
        return "watch" if self._enforces and is_watched else "none"

    def _reserve_bytes(self, tenant: Tenant, reading: Reading | None) -> int:
        """What the site keeps out of this GPU's shards. Where Slurm names no model, the least."""
        total, named = reading.total_bytes if reading else 0, tenant.steps[0].shards.lower()
        models = [model for model in self._site.config.gpu_model if model.memory <= total]
        own = [model for model in models if f"shard:{model.type.lower()}:" in named]
        return total - max((model.memory for model in own or models), default=total)

    def _lay_hook(self) -> bool:
        path, draft = self._hook_dir / _HOOK.name, self._hook_dir / "draft"
        try:
            self._hook_dir.mkdir(exist_ok=True)
            self._hook_dir.chmod(0o755)
            draft.write_bytes(_HOOK.read_bytes())
            draft.chmod(0o644)
            draft.replace(path)
        except OSError:
            return path.exists()
        return True

    def _audit(self, action: audit.NodeAction, tenant: Tenant, outcome: audit.Outcome) -> None:
        audit.record(
            action,
            "it is over its limit",
            outcome=outcome,
            fold=True,
            job=str(tenant.job),
            restarts=tenant.attempt[1],
            uid=tenant.steps[0].uid,
            gpu=tenant.gpu,
            used_bytes=tenant.used_bytes,
            limit_bytes=tenant.limit_bytes,
        )
