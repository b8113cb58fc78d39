"""Every use of a private torch name by this package. Tested on torch 2.9 and 2.13.

Nothing here is trusted blindly: `archive.can_pack` first compares a save with torch's own, and a load that finds a
name missing verifies the file and then calls `torch.load`.
"""

import copyreg
import functools
import inspect
import io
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
    writer: Any = torch._C.PyTorchFileWriter(io.BytesIO())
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


@functools.cache
def _storage_types() -> dict[torch.dtype, type]:
    """The class by which the pickle names the storage of each ordinary dtype."""
    names = torch.storage._dtype_to_storage_type_map()
    return {dtype: getattr(torch, name) for dtype, name in names.items() if not name.startswith("Q")}


def _location(obj: object, storage: Any) -> str:
    fake = getattr(obj, "_fake_device", None)
    return str(serialization.location_tag(storage) if fake is None else fake)


class Records(Protocol):
    """Where a load gets its bytes. Names are as torch has them: `data.pkl`, `data/0`."""

    def read(self, name: str) -> bytes: ...

    def storage(self, name: str, size: int) -> torch.UntypedStorage: ...


def load_through(open_records: Callable[[Any], AbstractContextManager[Records | None]]) -> Callable[..., Any] | None:
    """`torch.load`, reading each zip archive through `open_records(file)`, or by itself where that gives None.

    It is a copy of torch's own function with a few global names bound anew, so that the safe default, the unpickler,
    the environment's overrides and the other formats all stay torch's. None if this torch is built otherwise.
    """
    load, load_zip = unguarded("load"), getattr(serialization, "_load", None)
    if not (_uses(load, "_open_zipfile_reader") and _uses(load_zip, "get_storage_from_record", "detect_fake_mode")):
        return None

    @contextmanager
    def open_reader(file: Any) -> Iterator[object]:
        with serialization._open_zipfile_reader(file) as reader, open_records(file) as records:
            if records is None:
                yield reader
            else:
                yield _Overlay(
                    reader,
                    get_record=records.read,
                    get_storage_from_record=lambda name, size, kind: _Loaded(records.storage(name, size)),
                )

    # torch asks twice per storage whether tensors are being faked, which takes longer than reading a small one.
    fake_mode = torch._guards.detect_fake_mode(None)
    asked_once = _Overlay(torch, _guards=_Overlay(torch._guards, detect_fake_mode=lambda inputs: fake_mode))
    return _rebound(load, _open_zipfile_reader=open_reader, _load=_rebound(load_zip, torch=asked_once))


@functools.cache
def _uses(function: object, *names: str) -> bool:
    """Whether it is `torch.serialization`'s own function, and it or one inside it mentions all of `names`."""
    if not isinstance(function, types.FunctionType) or function.__globals__ is not vars(serialization):
        return False
    codes = [code for code in (function.__code__, *function.__code__.co_consts) if isinstance(code, types.CodeType)]
    return {name for code in codes for name in code.co_names}.issuperset(names)


def _rebound(function: Any, **names: object) -> Callable[..., Any]:
    copy = types.FunctionType(function.__code__, function.__globals__ | names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Overlay:
    """An object with some attributes replaced."""

    def __init__(self, beneath: object, **replaced: object) -> None:
        self._beneath = beneath
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(self._beneath, name)
        return value


class _Loaded:
    """As much of a tensor as torch uses to get at its storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._untyped_storage = storage

    def _typed_storage(self) -> "_Loaded":
        return self
