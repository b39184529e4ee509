"""Decide where each saved array goes: into one of the job's, or into a new one."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from moorage.checkpoint.boxes import Box
from moorage.checkpoint.catalog import Cover, Saved, box_of
from moorage.checkpoint.providers import block_for, dtypes
from moorage.checkpoint.providers.contract import Block, Shard
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.checkpoint.providers.objects import is_a
from moorage.checkpoint.rebuild import Rebuilder, Step, kind_of
from moorage.checkpoint.snapshot import Path, show


class StateOf(NamedTuple):
    """Stands for a tensor that an optimizer has not made yet."""

    parameter: Any


def is_dtensor(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def same_object(first: Path) -> UnsupportedError:
    return UnsupportedError(
        f"it is the same object as {show(first)}, but the two were saved with different values; "
        "start with a copy"
    )


class Targets:
    def __init__(self, maker: Rebuilder, ranks: int) -> None:
        self._maker, self._source, self._ranks = maker, maker.source, ranks
        # Holds each block too, so that no address is seen twice by chance.
        self._claims: dict[object, tuple[Cover, Path, Block]] = {}
        self._dtensors: list[Any] = []
        self._undecided: list[Step] = []

    def fits(self, block: Block, node: Any) -> bool:
        return not isinstance(self._match(block, node), str)

    def _match(self, block: Block, node: Any) -> Saved | str:
        """What was saved, or why the block cannot take it."""
        if kind_of(node) != block.saved_kind:
            return f"it is a {block.saved_kind}, but a {kind_of(node)} was saved"
        saved = self._source.array(node, self._maker.rank)
        shape = block.saved_region.global_shape if block.saved_region else tuple(block.shape)
        if shape != saved.whole.shape:
            return f"its shape is {shape}, but {saved.whole.shape} was saved"
        if block.saved_dtype != saved.piece.dtype:
            return f"its dtype is {block.saved_dtype}, but {saved.piece.dtype} was saved"
        return saved if block.can_be_written() else "it is read-only, or a broadcast view"

    def fill(self, target: Any, block: Block, node: Any, path: Path) -> Step:
        if isinstance(saved := self._match(block, node), str):
            raise UnsupportedError(saved)
        if block.saved_region and is_dtensor(target):
            self._dtensors.append(target)
        cover = self._cover(block, saved)
        # After `old = new = zeros(n)`, filling the second would silently overwrite the first.
        if block.size_bytes:
            first = self._claims.setdefault(block.memory_identity(), (cover, path, block))
            if first[0] is cover:
                write = functools.partial(self._maker.guarded, path, block.write)
                self._source.transfer.into(write, cover, loosely=block.takes_loose_writes())
            elif not self._source.transfer.are_equal(first[0], cover):
                raise same_object(first[1])
        return lambda: target

    def offer(self, target: Any, block: Block, node: Any, path: Path) -> Step:
        """For an array that an object showed in its state, and may not expect to see changed."""

        def decide() -> Step:
            claim = self._claims.get(block.memory_identity())
            if self._source.transfer.reserve(block.size_bytes) or (
                claim and claim[0].identity() != self._cover(block, self._saved(node)).identity()
            ):
                array = self._maker.whole(self._saved(node))
                return lambda: array
            return self.fill(target, block, node, path)

        return self._later(path, decide)

    def new(self, node: Any, path: Path) -> Step:
        saved = self._saved(node)
        if saved.is_sharded and "placements" in node:
            return self._later(path, lambda: self._new_dtensor(saved, node, path))
        if saved.is_sharded and self._ranks > 1:
            raise UnsupportedError(
                "a Shard was saved here, and the state has none to say which part this rank takes"
            )
        if saved.is_sharded and self._source.catalog.ranks == 1:
            box = box_of(saved.piece)
            array = Shard(self._maker.part(saved, box), saved.whole.shape, box.offsets)
        else:
            array = self._maker.whole(saved)
        return lambda: array

    def new_state(self, parameter: Any, node: Any, path: Path) -> Step:
        """Laid out like the parameter, which may have been laid out otherwise when it was saved."""
        saved = self._saved(node)
        shape = saved.whole.shape
        if is_dtensor(parameter) and shape == parameter.shape:
            return self._on_mesh(saved, parameter.device_mesh, parameter.placements, path)
        if is_dtensor(parameter) and ("placements" in node or len(shape) == parameter.ndim):
            from moorage.checkpoint.providers.dtensors import placements_of_factor

            placements = placements_of_factor(parameter, shape)
            return self._on_mesh(saved, parameter.device_mesh, placements, path)
        if saved.is_sharded and "placements" not in node:
            return self.new(node, path)
        device = parameter.device if shape == parameter.shape else "cpu"
        tensor = self._tensor(saved, saved.whole, device, path)
        return lambda: tensor

    def decide_the_rest(self) -> None:
        """Once the whole state has been seen."""
        for decide in self._undecided:
            decide()
        self._undecided.clear()

    def _later(self, path: Path, decide: Callable[[], Step]) -> Step:
        decided = functools.cache(functools.partial(self._maker.guarded, path, decide))
        self._undecided.append(decided)
        return lambda: decided()()

    def _saved(self, node: Any) -> Saved:
        return self._source.array(node, self._maker.rank)

    def _cover(self, block: Block, saved: Saved) -> Cover:
        region = block.saved_region
        box = Box(region.offsets, tuple(block.shape)) if region else saved.whole
        return self._source.catalog.cover(saved, box)

    def _new_dtensor(self, saved: Saved, node: Any, path: Path) -> Step:
        if self._dtensors:
            from moorage.checkpoint.providers.dtensors import layout_among

            if layout := layout_among(self._dtensors, saved.whole.shape, node["placements"]):
                return self._on_mesh(saved, *layout, path)
        elif self._ranks == 1 or self._ranks != self._source.catalog.ranks:
            array = self._maker.whole(saved)
            return lambda: array
        raise UnsupportedError(
            "a DTensor was saved here, and the state does not show which mesh it belongs on; "
            "start with a DTensor in its place"
        )

    def _on_mesh(self, saved: Saved, mesh: Any, placements: Any, path: Path) -> Step:
        from moorage.checkpoint.providers import dtensors

        shape, region = dtensors.locate(saved.whole.shape, mesh, tuple(placements))
        local = self._tensor(saved, Box(region.offsets, shape), mesh.device_type, path)
        return lambda: dtensors.from_local(local, saved.whole.shape, mesh, placements)

    def _tensor(self, saved: Saved, box: Box, device: Any, path: Path) -> Any:
        if str(device) == "cpu":
            return self._maker.part(saved, box)
        # Streamed to the device, so that the host need not hold all of it.
        dtype = dtypes.read_torch(saved.piece.dtype)
        tensor = dtypes.import_torch().empty(box.shape, dtype=dtype, device=device)
        block: Any = block_for(tensor)
        write = functools.partial(self._maker.guarded, path, block.write)
        self._source.transfer.into(write, self._source.catalog.cover(saved, box))
        return tensor
