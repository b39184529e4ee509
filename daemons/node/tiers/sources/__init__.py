"""Ways to find out which pages a process uses, the best first."""

from collections.abc import Callable

from moorage.daemons.node.tiers.sources.damon import Damon
from moorage.daemons.node.tiers.sources.idle_pages import IdlePages
from moorage.daemons.node.tiers.sources.source import Source
from moorage.daemons.node.tiers.sources.writes import Writes

# Each takes the daemon's mark, and raises UnusableError where it cannot work.
SOURCES: dict[str, Callable[[int], Source]] = {
    "damon": Damon,
    "idle-pages": lambda _: IdlePages(),
    "writes": lambda _: Writes(),
}
