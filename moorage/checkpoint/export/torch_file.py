"""Write a value as `torch.save` would: a zip of one pickle and each tensor's bytes.

`torch.save` itself needs every tensor in memory. The pickle uses only what
`torch.load(weights_only=True)` accepts.
"""

import contextlib
import functools
import pickle
import struct
import zipfile
from collections import Counter, OrderedDict, deque
from pathlib import PurePath
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np

from moorage.checkpoint.export.selection import Unread, name_of
from moorage.checkpoint.providers import dtypes
from moorage.checkpoint.snapshot import Path
from moorage.checkpoint.transfer import Transfer
from moorage.errors import BadInputError
from moorage.units import printable

# For `torch.load(mmap=True)`, whose tensors lie where the zip has them.
_ALIGN_BYTES = 64
# A zip entry's fixed header, the heading of the padding, and the 64-bit sizes.
_ENTRY_BYTES = 30 + 4 + 20
# Dtypes that came later have no storage class, and are rebuilt by another function.
_STORAGES = {
    "bool": "Bool", "uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int",
    "int64": "Long", "float16": "Half", "bfloat16": "BFloat16", "float32": "Float",
    "float64": "Double", "complex64": "ComplexFloat", "complex128": "ComplexDouble",
}  # fmt: skip


class _Global(NamedTuple):
    module: str
    name: str


class _Storage(NamedTuple):
    kind: _Global
    key: str
    elements: int


def write(out: BinaryIO, value: Any, transfer: Transfer, _step: int) -> tuple[int, list[str]]:
    pickler = _Pickler()
    text = pickle.PROTO + b"\x02" + pickler.dump(value, ()) + pickle.STOP
    with zipfile.ZipFile(out, "w") as archive, contextlib.ExitStack() as entry:
        for name, data in {"data.pkl": text, "byteorder": b"little", "version": b"3\n"}.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
        stream: IO[bytes]

        def put(key: str, start: int, data: memoryview) -> None:
            nonlocal stream
            if not start:
                entry.close()
                info = zipfile.ZipInfo(f"archive/data/{key}")
                padding = -(out.tell() + _ENTRY_BYTES + len(info.filename)) % _ALIGN_BYTES
                info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
                stream = entry.enter_context(archive.open(info, "w", force_zip64=True))
            stream.write(data)

        for key, array in pickler.storages.values():
            if not array.cover.size_bytes:
                put(key, 0, memoryview(b""))
            transfer.into(functools.partial(put, key), array.cover)
        transfer.fill()
    return pickler.tensors, []


class _Pickler:
    def __init__(self) -> None:
        self.storages: dict[object, tuple[str, Unread]] = {}
        self.tensors = 0

    def dump(self, value: Any, path: Path) -> bytes:
        if isinstance(value, Unread):
            return self._tensor(value, path)
        if isinstance(value, _Global):
            return pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        if isinstance(value, _Storage):
            identity = "storage", value.kind, value.key, "cpu", value.elements
            return self.dump(identity, path) + pickle.BINPERSID
        if isinstance(value, dict):
            return self._mapping(value, path)
        if isinstance(value, list | deque | tuple | frozenset):
            items = b"".join(self.dump(item, (*path, at)) for at, item in enumerate(value))
            if isinstance(value, list | deque):
                return pickle.EMPTY_LIST + pickle.MARK + items + pickle.APPENDS
            return pickle.MARK + items + pickle.TUPLE
        if isinstance(value, set):
            return self._call("builtins", "set", ([*value],), path)
        return self._scalar(value, path)

    def _scalar(self, value: Any, path: Path) -> bytes:
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool):
            return {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[value]
        if isinstance(value, int) and (size := value.bit_length() // 8 + 1) < 256:
            return pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True)
        if isinstance(value, float):
            return pickle.BINFLOAT + struct.pack(">d", value)
        if isinstance(value, str | PurePath):
            data = str(value).encode(errors="surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        if isinstance(value, complex):
            return self._call("builtins", "complex", (value.real, value.imag), path)
        if isinstance(value, bytes):
            return self._call("_codecs", "encode", (value.decode("latin1"), "latin1"), path)
        if isinstance(value, bytearray):
            return self._call("builtins", "bytearray", (bytes(value),), path)
        raise _unfit(path, f"this {type(value).__name__}")

    def _call(self, module: str, name: str, arguments: tuple[Any, ...], path: Path) -> bytes:
        return self.dump(_Global(module, name), path) + self.dump(arguments, path) + pickle.REDUCE

    def _mapping(self, value: dict[Any, Any], path: Path) -> bytes:
        text = pickle.EMPTY_DICT
        if isinstance(value, OrderedDict | Counter):
            text = self._call("collections", type(value).__name__, (), path)
        if value:
            pairs = (self.dump(k, path) + self.dump(item, (*path, k)) for k, item in value.items())
            text += pickle.MARK + b"".join(pairs) + pickle.SETITEMS
        if hasattr(value, "_metadata"):
            text += self.dump({"_metadata": value._metadata}, path) + pickle.BUILD
        return text

    def _tensor(self, array: Unread, path: Path) -> bytes:
        if not (dtype := dtypes.name_in_torch(array.dtype)):
            raise _unfit(path, f"an array of dtype {array.dtype}")
        self.tensors += 1
        box = array.cover.box
        # Tied arrays share a storage.
        identity = array.dtype, array.cover.identity()
        key, _ = self.storages.setdefault(identity, (str(len(self.storages)), array))
        view = 0, box.shape, box.strides(), False, OrderedDict[str, object]()
        if dtype in _STORAGES:
            storage = _Storage(_Global("torch", f"{_STORAGES[dtype]}Storage"), key, box.elements)
            return self._call("torch._utils", "_rebuild_tensor_v2", (storage, *view), path)
        storage = _Storage(_Global("torch.storage", "UntypedStorage"), key, array.cover.size_bytes)
        arguments = storage, *view, _Global("torch", dtype)
        return self._call("torch._utils", "_rebuild_tensor_v3", arguments, path)


def _unfit(path: Path, what: str) -> BadInputError:
    fault = f"{name_of(path) or 'the value'}: torch.load cannot take {what} with weights_only"
    return BadInputError(f"{printable(fault, 1000)}; choose another part with --key")
