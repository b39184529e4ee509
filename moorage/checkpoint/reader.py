"""Read checkpoints: verify every byte, then rebuild the values."""

import contextlib
import os
from collections import deque
from typing import Any

import msgspec
import numpy as np

from moorage.checkpoint import manifest
from moorage.checkpoint.folder import MANIFEST, SHARD_FILE, CheckpointId, Folder, folder_path
from moorage.checkpoint.log import say
from moorage.checkpoint.manifest import Array, Contents, DamagedError, Manifest
from moorage.checkpoint.providers import array_from_bytes, needs_target, provider_named
from moorage.checkpoint.providers.contract import Bytes
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.values import COLLECTIONS, MAPPINGS, VALUE_PROVIDERS
from moorage.errors import CheckpointError


def read_manifest(folder: Folder, which: CheckpointId) -> Manifest:
    try:
        return manifest.decode(folder.read(f"{which.name}/{MANIFEST}"))
    except OSError as error:
        raise DamagedError(f"{MANIFEST}: {error.strerror}") from error


class ShardReader:
    """One rank's part of a checkpoint, found whole. Its files stay open, so pruning is harmless."""

    def __init__(self, folder: Folder, which: CheckpointId, found: Manifest, rank: int) -> None:
        self._fds: dict[str, int] = {}
        try:
            self._contents = msgspec.json.decode(found.shards[rank].contents, type=Contents)
            for shard in found.shards:
                for name, entry in msgspec.json.decode(
                    shard.contents, type=Contents
                ).arrays.items():
                    if entry.placement != "rank":
                        self._contents.arrays.setdefault(name, entry)
                for file in shard.files:
                    self._verify(folder, which, file)
        except BaseException as error:
            self.close()
            if isinstance(error, msgspec.MsgspecError):
                raise DamagedError(f"the manifest is unreadable: {error}") from error
            raise
        self.tree = self._contents.tree

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.popitem()[1])

    def _verify(self, folder: Folder, which: CheckpointId, file: manifest.File) -> None:
        if not SHARD_FILE.fullmatch(file.name):
            raise DamagedError(f"the manifest names {file.name!r}, which is no shard")
        try:
            fd = self._fds[file.name] = folder.open(f"{which.name}/{file.name}")
            if (size := os.fstat(fd).st_size) != file.size_bytes:
                raise DamagedError(f"{file.name} has {size} bytes, not {file.size_bytes}")
            room = memoryview(bytearray(min(file.chunk_bytes, size)))
            for index, start in enumerate(range(0, size, file.chunk_bytes)):
                chunk = room[: size - start]
                self._read_into(chunk, file.name, start)
                if [manifest.checksum(chunk)] != file.xxh3[index : index + 1]:
                    raise DamagedError(
                        f"{file.name} fails its checksum in bytes {start} to {start + len(chunk)}"
                    )
        except OSError as error:
            raise DamagedError(f"{file.name}: {error.strerror}") from error

    def _read_into(self, room: memoryview, file: str, start: int) -> None:
        done = 0
        while done < len(room):
            if not (count := os.preadv(self._fds[file], [room[done:]], start + done)):
                raise DamagedError(f"{file} ends at byte {start + done}")
            done += count

    def entry(self, name: str) -> Array:
        return self._contents.arrays[self._contents.aliases.get(name, name)]

    def value(self, node: Any, made: dict[int, Any] | None = None) -> Any:
        """A new value for a node of the tree. Aliases that share `made` come back as one array."""
        made = {} if made is None else made
        if isinstance(node, list):
            return [self.value(item, made) for item in node]
        if not isinstance(node, dict):
            return node
        provider = node["provider"]
        if "array" in node:
            entry = self.entry(node["array"])
            if id(entry) not in made:
                made[id(entry)] = self._array(entry)
            array = made[id(entry)]
            if provider in ("bytes", "bytearray"):
                return array.tobytes() if provider == "bytes" else bytearray(array.tobytes())
            return array[()] if provider == "numpy.scalar" else array
        if "state" in node:
            state, owner = self.value(node["state"], made), provider_named(provider)
            return owner.put(None, state) if owner and not needs_target(provider) else state
        if provider in VALUE_PROVIDERS:
            return VALUE_PROVIDERS[provider].from_text(node["text"])
        if provider in MAPPINGS:
            mapping = MAPPINGS[provider](dict(self.value(node["items"], made)))
            if "metadata" in node and provider == "OrderedDict":
                mapping._metadata = self.value(node["metadata"], made)
            return mapping
        if provider == "deque":
            return deque(self.value(node["items"], made), node["maxlen"])
        if provider in COLLECTIONS:
            return COLLECTIONS[provider](self.value(node["items"], made))
        raise UnsupportedError(f"it needs the provider {provider!r}; upgrade Moorage")

    def _array(self, entry: Array) -> Any:
        if entry.shape != entry.global_shape:
            raise UnsupportedError(f"it has a {entry.placement!r} array; upgrade Moorage")
        return array_from_bytes(entry.provider, self._bytes(entry), entry.dtype, entry.shape)

    def _bytes(self, entry: Array) -> Bytes:
        data = np.empty(entry.size_bytes, np.uint8)
        self._read_into(data.data, entry.file, entry.start)
        return data

    def are_equal(self, one: Any, other: Any) -> bool:
        """Whether two nodes of the tree hold the same values."""
        if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
            if "array" not in one:
                return all(self.are_equal(one[field], other[field]) for field in one)
            first, second = self.entry(one["array"]), self.entry(other["array"])
            return first is second or np.array_equal(self._bytes(first), self._bytes(second))
        if isinstance(one, list) and isinstance(other, list):
            return len(one) == len(other) and all(map(self.are_equal, one, other))
        return bool(one == other)


def none_is_whole(directory: str, faults: dict[str, str]) -> CheckpointError:
    listed = "; ".join(f"{name}: {fault}" for name, fault in faults.items())
    return CheckpointError(
        f"no checkpoint in {directory} is usable ({listed}); to start over, move them away"
    )


def warn_of_fallback(directory: str, faults: dict[str, str], step: int) -> None:
    for name, fault in faults.items():
        say(f"skipped {os.path.join(directory, name)}: {fault}; falling back to step {step}")


def load(directory: str | os.PathLike[str], step: int | None = None) -> dict[Any, Any]:
    """The newest whole checkpoint, or the newest of `step`, as a dict.

    Models, optimizers and generators come back as their states. A checkpoint of several ranks
    comes back as `{rank: state}`. It only reads, so it is safe beside a running job.
    """
    directory = folder_path(directory)
    try:
        with contextlib.closing(Folder.at(directory)) as folder:
            while True:
                listed = folder.checkpoints()
                try:
                    return _load_newest(folder, directory, listed, step)
                except CheckpointError:
                    # A running job may have replaced them while they were being read.
                    if folder.checkpoints() == listed:
                        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {directory}: {error.strerror}") from error
    except UnsupportedError as error:
        raise CheckpointError(f"cannot load the checkpoint in {directory}: {error}") from error


def _load_newest(
    folder: Folder, directory: str, listed: list[CheckpointId], step: int | None
) -> dict[Any, Any]:
    faults: dict[str, str] = {}
    other_steps = set()
    for which in listed:
        try:
            found = read_manifest(folder, which)
            if step is not None and found.step != step:
                other_steps.add(found.step)
                continue
            states = {}
            for shard in found.shards:
                with contextlib.closing(ShardReader(folder, which, found, shard.rank)) as reader:
                    states[shard.rank] = reader.value(reader.tree)
        except DamagedError as error:
            faults[which.name] = str(error)
            continue
        warn_of_fallback(directory, faults, found.step)
        return states if found.ranks > 1 else states[0]
    if other_steps:
        steps = ", ".join(map(str, sorted(other_steps)))
        damage = "".join(f"; {name}: {fault}" for name, fault in faults.items())
        raise CheckpointError(
            f"{directory} has no whole checkpoint of step {step}; it has steps {steps}{damage}"
        )
    if faults:
        raise none_is_whole(directory, faults)
    raise CheckpointError(f"{directory} has no checkpoint")
