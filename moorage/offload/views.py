"""Offloaded state as tensors that hold no memory: each use reads it, and each change writes it."""

import ctypes
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from moorage.checkpoint.providers.contract import Block
from moorage.checkpoint.providers.dtypes import UnsupportedError
from moorage.errors import OffloadError
from moorage.offload.layout import Home
from moorage.offload.store import Store
from moorage.offload.work import gather, reach_of

# Elements that are copied at a time.
_RUN = 1 << 20


class Stored(NamedTuple):
    """One tensor of one parameter's state."""

    store: Store
    home: Home
    name: str

    def read(self, start: int, room: torch.Tensor) -> torch.Tensor:
        self.store.read(self.home, self.name, 4 * start, _bytes_of(room))
        return room

    def write(self, start: int, data: torch.Tensor) -> None:
        self.store.write(self.home, self.name, 4 * start, _bytes_of(data))

    def fill_from(self, tensor: torch.Tensor) -> None:
        """Of any dtype, layout and device, without a whole copy."""
        is_streamed = isinstance(tensor, StateView) and tensor.is_contiguous()
        source: Any = tensor if is_streamed else materialized(tensor).detach()
        for start in range(0, tensor.numel(), _RUN):
            room = _room(min(_RUN, tensor.numel() - start))
            if is_streamed:
                source.stored.read(source.storage_offset() + start, room)
            else:
                gather(room, source, start)
            self.write(start, room)


class StateView(torch.Tensor):
    """Saved, pickled or copied, it becomes an ordinary tensor."""

    stored: Stored
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, stored: Stored, like: torch.Tensor | None = None) -> "StateView":
        """`like` has the shape, strides and offset of a view."""
        if like is None:
            like = torch.empty(stored.home.shape, dtype=torch.float32, device="meta")
        view: StateView = torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=torch.float32,
            device=stored.home.kind.device,
        )
        view.stored = stored
        return view

    def shows(self, home: Home, name: str) -> bool:
        is_whole = self.shape == home.shape and self.is_contiguous()
        return self.stored.home is home and self.stored.name == name and is_whole

    def __moorage_block__(self) -> Block:
        if not self.is_contiguous():
            raise UnsupportedError("it is a strided view of offloaded state; clone() it")
        return _StoredBlock(self)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if operation.is_view and isinstance(args[0], StateView):
            return _view(operation, args[0], args[1:], kwargs)
        if operation.namespace == "c10d":
            # It declares none of its writes, and makes them later.
            raise OffloadError(f"{operation} cannot work on offloaded state; clone(), then copy_()")
        if torch.Tag.inplace_view in operation.tags:
            raise OffloadError(f"{operation} would reshape offloaded state; clone() it first")
        spans: dict[int, tuple[StateView, torch.Tensor]] = {}
        views: dict[int, StateView] = {}

        def load(view: StateView) -> torch.Tensor:
            if id(view) not in spans:
                spans[id(view)] = view, _span_of(view)
            tensor = spans[id(view)][1].as_strided(view.shape, view.stride())
            views[id(tensor)] = view
            return tensor

        plain_args, plain_kwargs = tree_map_only(StateView, load, (args, kwargs))
        result = operation(*plain_args, **plain_kwargs)
        for view in _written_by(operation, args, kwargs):
            view.stored.write(int(view.storage_offset()), spans[id(view)][1].cpu())
        return tree_map_only(torch.Tensor, lambda tensor: views.get(id(tensor), tensor), result)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        if values.shape != self.shape:
            raise OffloadError("offloaded state keeps its shape; replace its entry in `state`")
        self.copy_(values.detach())

    def to(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        # Torch's optimizers name both as they load a state, and must get memory of their own.
        if kwargs.keys() >= {"dtype", "device"}:
            kwargs["copy"] = True
        moved = super().to(*args, **kwargs)
        if moved is not self and moved.dtype == self.dtype and not moved.is_inference():
            vars(moved)["_mirrors"] = id(self), self.stored.store.changes, moved._version
        return moved

    def is_mirrored_by(self, other: object) -> bool:
        """Whether `other` is what `to` made of this, and neither has changed since."""
        mark = getattr(other, "_mirrors", None)
        return bool(mark) and mark == (id(self), self.stored.store.changes, other._version)  # type: ignore[attr-defined]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.cpu_copy().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.cpu_copy()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<offloaded {self.stored.name} of shape {tuple(self.shape)}>"

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec and not self.ndim else repr(self)

    def numpy(self, *, force: bool = False) -> Any:
        """Read-only, since a write to it would be lost."""
        array = self.cpu_copy().numpy()
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.cpu_copy().tolist()

    def data_ptr(self) -> int:
        raise OffloadError("offloaded state has no address; clone() it first")

    def cpu_copy(self) -> torch.Tensor:
        span = self.stored.read(int(self.storage_offset()), _room(reach_of(self)))
        return span.as_strided(self.shape, self.stride())


def materialized(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu_copy() if isinstance(tensor, StateView) else tensor


class _StoredBlock(Block):
    def __init__(self, view: StateView) -> None:
        super().__init__(view.shape, torch.float32)
        self._stored, self._origin = view.stored, 4 * int(view.storage_offset())

    def read(self, start: int, room: memoryview) -> None:
        store, home, name = self._stored
        store.read(home, name, self._origin + start, room)

    def write(self, start: int, data: memoryview) -> None:
        store, home, name = self._stored
        store.write(home, name, self._origin + start, data)

    def memory_identity(self) -> object:
        return self._stored, self._origin, self.shape


def _view(operation: Any, base: StateView, args: Any, kwargs: Any) -> Any:
    """Views stay offloaded, so that a write through one is not lost."""
    whole = torch.empty(base.stored.home.shape, dtype=torch.float32, device="meta")
    like = whole.as_strided(base.shape, base.stride(), base.storage_offset())

    def wrap(view: torch.Tensor) -> StateView:
        if view.dtype != torch.float32 or view.is_neg():
            raise OffloadError(f"{operation} would reinterpret offloaded state; clone() it first")
        return StateView(base.stored, view)

    return tree_map_only(torch.Tensor, wrap, operation(like, *args, **kwargs))


def _written_by(operation: Any, args: Any, kwargs: Any) -> list[StateView]:
    declared = operation._schema.arguments
    given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
    written = [given.get(e.name) for e in declared if e.alias_info and e.alias_info.is_write]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, StateView)]


def _span_of(view: StateView) -> torch.Tensor:
    return view.stored.read(int(view.storage_offset()), _room(reach_of(view))).to(view.device)


def _room(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.float32, device="cpu")


def _bytes_of(flat: torch.Tensor) -> memoryview:
    """It keeps the tensor alive, for a job that outlasts its interrupted caller."""
    data = (ctypes.c_ubyte * flat.nbytes).from_address(flat.data_ptr())
    vars(data)["owner"] = flat
    return memoryview(data).cast("B")
