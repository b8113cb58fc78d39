"""Every use of a private torch name by this package. Tested on torch 2.13.

Nothing here is trusted blindly: `archive.can_pack` first compares a save with torch's own, and a load that finds a
name missing verifies the file and then calls `torch.load`.
"""

import copyreg
import functools
import inspect
import io
import os
import pickle
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch import serialization


class _NoHooks:
    """Pickles as an empty `OrderedDict` does, in a fraction of the time."""

    __slots__ = ()
    reduced = (OrderedDict, ())


_STORAGE = object()  # Stands for the storage of the tensor that was reduced last.
_NEVER_STORAGES = frozenset({int, str, tuple, bool, float, list, dict, type, types.FunctionType, _NoHooks})


def unguarded(name: str) -> Callable[..., Any]:
    """torch's own `save` or `load`, from under the guard."""
    function: Callable[..., Any] = inspect.unwrap(getattr(serialization, name))
    return function


def storage_alignment() -> int:
    return int(serialization._get_storage_alignment())


def is_customised() -> bool:
    """Whether `torch.save` has been told to leave out data or checksums."""
    return serialization._serialization_tls.skip_data or not serialization.get_crc32_options()


def name_digest(names: Iterable[str]) -> int:
    """The first half of `serialization_id`. It follows the order of a C++ hash table, so only torch can tell it."""
    writer: Any = torch._C.PyTorchFileWriter(os.devnull)
    try:
        for name in names:
            writer.write_record(name, "", 0)
    finally:
        writer.write_end_of_file()
    return int(writer.serialization_id()[:20])


class _Pickler(pickle.Pickler):
    """In Python 3.13.0, only a subclass takes a `persistent_id`."""


def pickle_apart(obj: object, protocol: int | None) -> tuple[bytes, list[torch.UntypedStorage]]:
    """The `data.pkl` that `torch.save` makes of `obj`, and the storages that it refers to, in order.

    torch spends its time asking each object if it is a storage, and each tensor if it is one of a dozen rare kinds.
    """
    storages: list[torch.UntypedStorage] = []
    keys: dict[int, str] = {}
    dtypes: dict[int, torch.dtype] = {}
    storage_types = _storage_types()
    rebuild, metadata_of = torch._utils._rebuild_tensor_v2, torch._C._get_tensor_metadata  # type: ignore[attr-defined]
    cpu_comes_first = serialization._package_registry[0][1] is serialization._cpu_tag
    last: tuple[object, ...] = ()

    def refer(storage: Any, dtype: torch.dtype, kind: type, location: str, count: int) -> tuple[object, ...]:
        if location != "meta" and (address := storage.data_ptr()) and dtypes.setdefault(address, dtype) != dtype:
            raise RuntimeError("Cannot save multiple tensors or storages that view the same data as different types")
        key = keys.setdefault(storage._cdata, str(len(keys)))
        if len(keys) > len(storages):
            storages.append(storage)
        return ("storage", kind, key, location, count)

    def reduce_tensor(tensor: torch.Tensor) -> Any:
        nonlocal last
        dtype = tensor.dtype
        if (
            dtype not in storage_types
            or not ((on_cpu := tensor.is_cpu) or tensor.is_cuda)
            or tensor.layout is not torch.strided
            or tensor.is_nested
            or tensor.__dict__
            or tensor._backward_hooks
            or metadata_of(tensor)
        ):
            return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL if protocol is None else protocol)
        storage = tensor.untyped_storage()
        location = "cpu" if on_cpu and cpu_comes_first else serialization.location_tag(storage)
        last = refer(storage, dtype, storage_types[dtype], location, storage.nbytes() // dtype.itemsize)
        shape, stride = tuple(tensor.shape), tensor.stride()
        return rebuild, (_STORAGE, tensor.storage_offset(), shape, stride, tensor.requires_grad, _NoHooks())

    def persistent_id(obj: Any) -> tuple[object, ...] | None:
        if type(obj) in _NEVER_STORAGES:
            return None
        if obj is _STORAGE:
            return last
        if isinstance(obj, torch.TypedStorage):
            storage, kind = obj._untyped_storage, getattr(torch, obj._pickle_storage_type())
            return refer(storage, obj.dtype, kind, _location(obj, storage), obj._size())
        if torch.is_storage(obj):
            kind = serialization.normalize_storage_type(type(obj))
            return refer(obj, torch.uint8, kind, _location(obj, obj), obj.nbytes())
        return None

    pickled = io.BytesIO()
    pickler = _Pickler(pickled, protocol)
    pickler.persistent_id = persistent_id  # type: ignore[method-assign]
    if torch.Tensor.__reduce_ex__.__globals__ is vars(torch._tensor):  # Nobody has replaced it.
        pickler.dispatch_table = {
            torch.Tensor: reduce_tensor,
            _NoHooks: attrgetter("reduced"),
            **copyreg.dispatch_table,
        }
    pickler.dump(obj)
    return pickled.getvalue(), storages


def _storage_types() -> dict[torch.dtype, type]:
    """The class by which the pickle names the storage of each ordinary dtype."""
    names = torch.storage._dtype_to_storage_type_map()
    return {dtype: getattr(torch, name) for dtype, name in names.items() if not name.startswith("Q")}


def _location(obj: object, storage: torch.UntypedStorage) -> str:
    fake = getattr(obj, "_fake_device", None)
    return str(serialization.location_tag(storage) if fake is None else fake)


class Records(Protocol):
    """Where a load gets its bytes. Names are as torch has them: `data.pkl`, `data/0`."""

    def read(self, name: str) -> bytes: ...

    def storage(self, name: str, size: int) -> torch.UntypedStorage: ...


def load_through(open_records: Callable[[Any], AbstractContextManager[Records | None]]) -> Callable[..., Any] | None:
    """`torch.load`, reading each zip archive through `open_records(file)`, or by itself where that gives None.

    It is torch's own code with one global name bound anew, so that the safe default, the environment's overrides and
    the other formats stay torch's to decide. None if this torch is built otherwise.
    """
    load = unguarded("load")
    code = getattr(load, "__code__", None)
    if code is None or load.__globals__ is not vars(serialization) or "_open_zipfile_reader" not in code.co_names:
        return None
    if not (inner := getattr(serialization, "_load", None)) or "get_storage_from_record" not in _names_in(inner):
        return None

    @contextmanager
    def open_reader(file: Any) -> Iterator[object]:
        with serialization._open_zipfile_reader(file) as reader, open_records(file) as records:
            yield reader if records is None else _Reader(reader, records)

    rebound = types.FunctionType(
        code, {**load.__globals__, "_open_zipfile_reader": open_reader}, None, load.__defaults__
    )
    rebound.__kwdefaults__ = load.__kwdefaults__
    return rebound


@functools.cache
def _names_in(function: Callable[..., Any]) -> set[str]:
    """The attributes that the functions inside `function` use."""
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())
    return {name for code in constants if isinstance(code, types.CodeType) for name in code.co_names}


class _Reader:
    """Stands in for `PyTorchFileReader`, which still answers all that is not a record's bytes."""

    def __init__(self, reader: object, records: Records) -> None:
        self._reader = reader
        self._records = records

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_record(self, name: str) -> bytes:
        return self._records.read(name)

    def get_storage_from_record(self, name: str, size: int, kind: type) -> "_Loaded":
        return _Loaded(self._records.storage(name, size))


class _Loaded:
    """As much of a tensor as torch uses to get at its storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._untyped_storage = storage

    def _typed_storage(self) -> "_Loaded":
        return self


def dcp_place(shard: str, offset: int, length: int) -> object:
    """Where an item is, as the index of a `torch.distributed.checkpoint` folder has it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(shard, offset, length)


def dcp_version() -> str | None:
    from torch.distributed.checkpoint import filesystem

    return getattr(filesystem, "CURRENT_DCP_VERSION", None)
