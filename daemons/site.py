"""The configuration that a daemon runs by: reloads, and the off switch."""

import logging
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from moorage.config import Config
from moorage.daemons import audit
from moorage.errors import MoorageError
from moorage.units import printable

log = logging.getLogger(__name__)

SWITCHED_OFF = "Moorage is switched off at this site"

# Sockets, locks and whom to believe are settled when a daemon starts.
_BOTH = (
    *("cluster.slurm_user", "cluster.slurmd_user", "cluster.munge_socket"),
    *("planner.host", "planner.port"),
)
PLANNER_RESTART_KEYS = (*_BOTH, "planner.state_dir", "planner.slurm_backend")
NODE_RESTART_KEYS = (*_BOTH, "node.run_dir", "containers.cache_dir")


class Site:
    """Read `config` at each use: it is replaced whole, so any thread may."""

    def __init__(self, load: Callable[[], Config], restart_keys: Sequence[str] = ()) -> None:
        self._load, self._restart_keys = load, restart_keys
        # As the file has it, but for the keys that wait for a restart.
        self.written = load()
        self._planner_is_on = True
        self.config = self._in_effect()
        # Why the last reload was rejected.
        self.fault: str | None = None
        self.needs_restart: tuple[str, ...] = ()

    def reload(self) -> None:
        try:
            fresh = self._load()
            waiting = [k for k in _differences(self.written, fresh) if k in self._restart_keys]
            fresh = _with_keys(fresh, waiting, self.written)
        # Whatever a file brings out, the daemon goes on.
        except Exception as error:
            said = str(error) if isinstance(error, MoorageError) else repr(error)
            self.fault = printable(said, 500)
            log.error("not reloaded, so the old configuration stays: %s", self.fault)
            audit.record("reload", "SIGHUP", outcome="failed", error=self.fault)
            return
        changed = ", ".join(_differences(self.written, fresh))
        self.written, self.fault, self.needs_restart = fresh, None, tuple(waiting)
        log.info("reloaded; changed: %s", changed or "nothing")
        if waiting:
            log.warning("only a restart changes %s", ", ".join(waiting))
        audit.record("reload", "SIGHUP", changed=changed, needs_restart=", ".join(waiting) or None)
        self._take_effect("cluster.enabled was reloaded")

    def follow_planner(self, enabled: bool) -> None:
        """A node is on only if the planner and its own file both say so."""
        if enabled != self._planner_is_on:
            self._planner_is_on = enabled
            self._take_effect("cluster.enabled on the planner")

    def _take_effect(self, why: str) -> None:
        before, self.config = self.config, self._in_effect()
        if (enabled := self.config.cluster.enabled) != before.cluster.enabled:
            log.warning("switched %s: %s", "on" if enabled else "off", why)
            audit.record("switch", why, enabled=enabled)

    def _in_effect(self) -> Config:
        config = self.written
        if config.cluster.enabled and self._planner_is_on:
            return config
        return replace(
            config,
            cluster=replace(config.cluster, enabled=False),
            preemption=replace(config.preemption, mode="off"),
            time_limit=replace(config.time_limit, mode="off"),
            flush_behind=replace(config.flush_behind, mode="off"),
            containers=replace(config.containers, staging="off"),
            tiers=replace(config.tiers, mode="off"),
            gpus=replace(config.gpus, mode="off"),
            pairing=replace(config.pairing, mode="off"),
            offload=replace(config.offload, mode="off"),
        )


def _differences(old: Config, new: Config) -> list[str]:
    keys = []
    for name in Config.__struct_fields__:
        before, after = getattr(old, name), getattr(new, name)
        if isinstance(before, tuple):
            keys += [name] * (before != after)
        else:
            fields = before.__struct_fields__
            keys += [f"{name}.{k}" for k in fields if getattr(before, k) != getattr(after, k)]
    return keys


def _with_keys(config: Config, keys: Sequence[str], source: Config) -> Config:
    for name, key in (each.split(".") for each in keys):
        section = replace(getattr(config, name), **{key: getattr(getattr(source, name), key)})
        config = replace(config, **{name: section})
    return config
