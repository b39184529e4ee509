"""Copy CUDA tensors on a stream of their own, into slots that are pinned once all are touched."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
import xxhash

from moorage.checkpoint.capture.mover import Span
from moorage.checkpoint.capture.slots import Slots
from moorage.checkpoint.providers.contract import Block
from moorage.checkpoint.providers.frozen import FrozenBlock
from moorage.checkpoint.providers.tensors import TensorBlock

_PINNED_FOR_ALL_DEVICES = 1
# A digest takes twice this in device memory.
_SLAB_BYTES = 8 << 20
_ROW_WORDS = 1024


def is_on_gpu(block: Block) -> TypeGuard[TensorBlock]:
    return isinstance(block, TensorBlock) and block.tensor.is_cuda


def frozen(block: Block) -> Block:
    """A private copy; on its own GPU, so that the job need not wait for its queued work."""
    if not is_on_gpu(block):
        return FrozenBlock.of(block)
    clone = TensorBlock(block.tensor.clone())
    clone.shape, clone.saved_region = block.shape, block.saved_region
    return clone


def copies_for(blocks: Iterable[Block]) -> "CudaCopies | None":
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return None
    return CudaCopies({block.tensor.device for block in blocks if is_on_gpu(block)})


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class CudaCopies:
    def __init__(self, devices: set[torch.device]) -> None:
        self._devices = devices
        self.follow_job()

    def follow_job(self) -> None:
        for device in self._devices:
            _copy_stream(device).wait_stream(torch.cuda.current_stream(device))

    def holds(self, block: Block) -> bool:
        return is_on_gpu(block)

    def start_copy(self, span: Span, slots: Slots, slot: int, at: int) -> None:
        block, start, size_bytes = span
        assert isinstance(block, TensorBlock)
        with _on_copy_stream(block):
            # Pinning and touching would hold each other up, and the first save with them.
            if slot not in slots.pinned and slots.are_all_touched:
                slots.pinned[slot] = pin(
                    slots.address + slot, slots.chunk_bytes, block.tensor.device
                )
            room = torch.frombuffer(slots.memory[at : at + size_bytes], dtype=torch.uint8)
            room.copy_(block.bytes_at(start, size_bytes), non_blocking=True)

    def finish_copies(self) -> None:
        for device in self._devices:
            _copy_stream(device).synchronize()

    def digest(self, block: Block) -> bytes:
        assert isinstance(block, TensorBlock)
        with _on_copy_stream(block):
            return digest_in_place(block)


@contextlib.contextmanager
def _on_copy_stream(block: TensorBlock) -> Iterator[None]:
    # A new thread is on device 0, and would make a context there.
    device = block.tensor.device
    with torch.cuda.device(device), torch.cuda.stream(_copy_stream(device)):
        yield


def pin(address: int, size_bytes: int, device: torch.device) -> Callable[[], None]:
    """Returns what unpins. If it is refused, copies still work, through the driver's buffer."""
    runtime = torch.cuda.cudart()  # type: ignore[no-untyped-call]

    def unpin() -> None:
        with contextlib.suppress(RuntimeError), torch.cuda.device(device):
            runtime.cudaHostUnregister(address)

    if int(runtime.cudaHostRegister(address, size_bytes, _PINNED_FOR_ALL_DEVICES)) == 0:
        return unpin
    # The runtime keeps the error for this thread's next launch to trip over: let this be it.
    with contextlib.suppress(RuntimeError):
        torch.ones(1, device=device)
    return lambda: None


def digest_in_place(block: TensorBlock) -> bytes:
    """Only 8 bytes in 4,096 leave the device, so comparing replicas costs no full transfer.

    Each row of 32-bit words is summed with fixed random 64-bit weights. Two rows that differ have
    the same sum with a chance of at most 2^-33.
    """
    weights, running = _weights(block.tensor.device), xxhash.xxh3_128()
    sums = []
    for start in range(0, block.size_bytes, _SLAB_BYTES):
        data = block.bytes_at(start, min(_SLAB_BYTES, block.size_bytes - start))
        if (short := -data.numel() % (4 * _ROW_WORDS)) or data.storage_offset() % 4:
            data = torch.cat([data, data.new_zeros(short)])
        sums.append(data.view(torch.int32).view(-1, _ROW_WORDS).long().mul_(weights).sum(1))
    if sums:
        found = torch.cat(sums).cpu()
        running.update(ctypes.string_at(found.data_ptr(), found.nbytes))
    return running.digest()


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    weights = [xxhash.xxh3_64_intdigest(b"%d" % word) - 2**63 for word in range(_ROW_WORDS)]
    return torch.tensor(weights, dtype=torch.int64, device=device)
