"""Send shards between nodes' local folders, through the job's own MPI or torch.distributed.

Once a shard is announced all of it is sent and received, whatever fails at either end, so that no
rank is left waiting.
"""

import contextlib
import struct
from itertools import zip_longest

from moorage.checkpoint import manifest
from moorage.checkpoint.folder import CheckpointId
from moorage.checkpoint.levels.carry import Inlet, Outlet, pieces_of, room_for
from moorage.checkpoint.levels.local import LocalFolder
from moorage.checkpoint.manifest import DamagedError, Manifest
from moorage.checkpoint.ranks import Ranks
from moorage.policies.partners import Trip, rounds

_LENGTH = struct.Struct("q")


def ship(
    ranks: Ranks, local: LocalFolder | None, which: CheckpointId, trips: list[Trip]
) -> list[str]:
    """Collective. Returns why shards that reached this rank could not be kept."""
    faults = []
    for turn in rounds(trips):
        out = next((trip for trip in turn if trip.sender == ranks.rank), None)
        origin = next((trip.sender for trip in turn if trip.receiver == ranks.rank), None)
        to = out.receiver if out else None
        offered = local.record(which, out.shard) if out and local else None
        coming = _swap_records(ranks, offered, to, origin)
        if fault := _swap_shards(ranks, local, which, (offered, to), (coming, origin)):
            faults.append(fault)
    return faults


def _swap_records(
    ranks: Ranks, offered: Manifest | None, to: int | None, origin: int | None
) -> Manifest | None:
    data = bytearray(manifest.encode(offered) if offered else b"")
    length = bytearray(_LENGTH.size)
    ranks.swap(memoryview(bytearray(_LENGTH.pack(len(data)))), to, memoryview(length), origin)
    room = bytearray(_LENGTH.unpack(length)[0])
    ranks.swap(memoryview(data), to if data else None, memoryview(room), origin if room else None)
    return manifest.decode(bytes(room)) if room else None


def _swap_shards(
    ranks: Ranks,
    local: LocalFolder | None,
    which: CheckpointId,
    sending: tuple[Manifest | None, int | None],
    receiving: tuple[Manifest | None, int | None],
) -> str | None:
    (offered, to), (coming, origin) = sending, receiving
    outgoing, incoming = (pieces_of(record) if record else [] for record in (offered, coming))
    data, room = room_for(outgoing), room_for(incoming)
    outlet = inlet = fault = None
    with contextlib.ExitStack() as stack:
        if local:
            outlet = stack.enter_context(contextlib.closing(Outlet(local.folder, which)))
        # Two nodes may have been given one folder, and the sender be reading these very files.
        if local and coming and coming.shards[0].rank not in local.ranks_held(which):
            inlet = stack.enter_context(contextlib.closing(Inlet(local.folder, which.name, coming)))
        for sent, taken in zip_longest(outgoing, incoming):
            if sent and outlet:
                with contextlib.suppress(DamagedError):  # The receiver's checksum finds it.
                    outlet.read(sent, data)
            ranks.swap(
                data[: sent.size_bytes if sent else 0],
                to if sent else None,
                room[: taken.size_bytes if taken else 0],
                origin if taken else None,
            )
            try:
                if taken and inlet and not fault:
                    inlet.write(taken, room)
                    if taken is incoming[-1]:
                        inlet.finish()
            except (OSError, DamagedError) as error:
                fault = f"from rank {origin}: {error}"
    return fault
