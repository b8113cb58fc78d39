"""This package's uses of private torch names. Loads are tested on torch 2.1 and 2.13, and saves on 2.9 and 2.13.

Each use has a fallback. `archive.can_pack` compares a sample with torch's own bytes before `pickle_apart` is trusted,
and `can_hook_load` inspects `torch.load` before it is hooked.
"""

import copyreg
import functools
import inspect
import io
import pickle
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, BinaryIO, Protocol, cast

import torch
from torch import _weights_only_unpickler, serialization

from torchward.findings.debug import debug
from torchward.record.save_report import is_saving
from torchward.serialization.memory import CPU
from torchward.serialization.plain_unpickler import NotPlainError, unpickle_plain


class _NoHooks:
    """A tensor's empty backward hooks. It pickles to the same bytes as an empty `OrderedDict`, but faster."""

    __slots__ = ()
    reduced = (OrderedDict, ())


_STORAGE = object()  # A placeholder for the storage of the tensor that was reduced most recently.
_NEVER_STORAGES = frozenset(
    {int, str, tuple, bool, float, list, dict, type, types.FunctionType, OrderedDict, torch.Tensor, _NoHooks}
)
_PLAIN_FUNCTIONS = ("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter", "collections.OrderedDict")


def unguarded(name: str) -> Any:
    """Return a function of `torch.serialization`, such as `save`, without the guard's wrapper. None if it is gone."""
    return inspect.unwrap(getattr(serialization, name, None))  # type: ignore[arg-type]


def storage_alignment() -> int:
    return int(serialization._get_storage_alignment())


def is_customised() -> bool:
    """Return whether `torch.save` has been told to leave out data or checksums."""
    return serialization._serialization_tls.skip_data or not serialization.get_crc32_options()


def name_digest(names: Iterable[str]) -> int:
    """Return the first half of `serialization_id`. It depends on the order of a C++ hash table, so ask torch."""
    writer: Any = torch._C.PyTorchFileWriter(io.BytesIO())
    try:
        for name in names:
            writer.write_record(name, "", 0)
    finally:
        writer.write_end_of_file()
    return int(writer.serialization_id()[:20])


class _Pickler(pickle.Pickler):
    """In Python 3.13.0, `persistent_id` can be assigned only on an instance of a subclass."""


def pickle_apart(obj: object, protocol: int | None) -> tuple[bytes, list[torch.UntypedStorage]]:
    """Return the `data.pkl` that `torch.save` makes of `obj`, and the storages that it refers to, in order.

    This follows `torch.serialization._save`, but is faster. torch spends most of its time checking whether each object
    is a storage, and whether each tensor is of a rare kind. Here, plain tensors and built-in types skip both.
    """
    storages: list[torch.UntypedStorage] = []
    keys: dict[int, str] = {}
    dtypes: dict[int, torch.dtype] = {}
    storage_types = _storage_types()
    rebuild, metadata_of = torch._utils._rebuild_tensor_v2, torch._C._get_tensor_metadata  # type: ignore[attr-defined]
    cpu_comes_first = serialization._package_registry[0][1] is serialization._cpu_tag
    last_id: tuple[object, ...] = ()

    def storage_id(storage: Any, dtype: torch.dtype, kind: type, location: str, count: int) -> tuple[object, ...]:
        if location != "meta" and (address := storage.data_ptr()) and dtypes.setdefault(address, dtype) != dtype:
            raise RuntimeError("Cannot save multiple tensors or storages that view the same data as different types")
        if (key := keys.get(identity := storage._cdata)) is None:
            key = keys[identity] = str(len(keys))
            storages.append(storage)
        return ("storage", kind, key, location, count)

    def reduce_tensor(tensor: torch.Tensor) -> Any:
        nonlocal last_id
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
        last_id = storage_id(storage, dtype, storage_types[dtype], location, storage.nbytes() // dtype.itemsize)
        shape, stride = tuple(tensor.shape), tensor.stride()
        return rebuild, (_STORAGE, tensor.storage_offset(), shape, stride, tensor.requires_grad, _NoHooks())

    def persistent_id(obj: Any) -> tuple[object, ...] | None:
        if type(obj) in _NEVER_STORAGES:
            return None
        if obj is _STORAGE:
            return last_id
        if isinstance(obj, torch.TypedStorage):
            storage, kind = obj._untyped_storage, getattr(torch, obj._pickle_storage_type())
            return storage_id(storage, obj.dtype, kind, _location(obj, storage), obj._size())
        if torch.is_storage(obj):
            kind = serialization.normalize_storage_type(type(obj))
            return storage_id(obj, torch.uint8, kind, _location(obj, obj), obj.nbytes())
        return None

    pickled = io.BytesIO()
    pickler = _Pickler(pickled, protocol)
    pickler.persistent_id = persistent_id  # type: ignore[method-assign]
    if torch.Tensor.__reduce_ex__.__globals__ is vars(torch._tensor):  # No library has replaced it.
        pickler.dispatch_table = {
            torch.Tensor: reduce_tensor,
            _NoHooks: attrgetter("reduced"),
            **copyreg.dispatch_table,
        }
    pickler.dump(obj)
    return pickled.getvalue(), storages


@functools.cache
def _storage_types() -> dict[torch.dtype, type]:
    """Return the storage class that a pickle names for each dtype, leaving out the quantized ones."""
    names = torch.storage._dtype_to_storage_type_map()
    return {dtype: getattr(torch, name) for dtype, name in names.items() if not name.startswith("Q")}


def _location(obj: object, storage: Any) -> str:
    fake = getattr(obj, "_fake_device", None)
    return str(serialization.location_tag(storage) if fake is None else fake)


@functools.cache
def defer_worker_errors() -> None:
    """Keep torch's SIGCHLD handler from raising inside a save, as it does when `torchrun` signals a rank's workers.

    The loader still finds its workers dead when it next waits for a batch.
    """
    signal_handling: Any = sys.modules.get("torch.utils.data._utils.signal_handling")
    if (original := getattr(signal_handling, "_error_if_any_worker_fails", None)) is None:
        debug("this torch has no _error_if_any_worker_fails, so a dying worker can interrupt a save")
        return

    def raise_unless_saving() -> None:
        if not is_saving():
            original()

    signal_handling._error_if_any_worker_fails = raise_unless_saving


class RecordReader(Protocol):
    """Where a load gets its bytes. Records are named as torch names them: `data.pkl`, `data/0`."""

    def read(self, name: str) -> bytes: ...

    def storage(self, name: str, size: int) -> torch.UntypedStorage: ...


@dataclass(frozen=True)
class TorchArchive:
    """A zip archive that `torch.load` has opened and is about to unpickle. As a `RecordReader`, it is torch's own."""

    file: BinaryIO
    start: int
    _reader: Any
    _args: tuple[Any, ...]
    _kwargs: dict[str, Any]

    @property
    def is_mapped(self) -> bool:
        """Whether the load uses `mmap=True`."""
        return self._kwargs.get("overall_storage") is not None

    def read(self, name: str) -> bytes:
        return cast(bytes, self._reader.get_record(name))

    def storage(self, name: str, size: int) -> torch.UntypedStorage:
        tensor = self._reader.get_storage_from_record(name, size, torch.UntypedStorage)
        return cast(torch.UntypedStorage, tensor._typed_storage()._untyped_storage)

    def unpickle(self, records: RecordReader | None = None) -> Any:
        """Finish the load with torch's own code, reading through `records` if it is given."""
        load, reader = unguarded("_load"), self._reader
        if records is not None:
            reader = _Overlay(
                reader,
                get_record=records.read,
                get_storage_from_record=lambda name, size, kind: _StorageAsTensor(records.storage(name, size)),
            )
        if _mentions(load, "detect_fake_mode"):
            # torch 2.9 and 2.13 ask twice for each storage whether tensors are fake, which is slower than a small read.
            fake_mode = torch._guards.detect_fake_mode(None)
            guards = _Overlay(torch._guards, detect_fake_mode=lambda inputs: fake_mode)
            load = _with_globals(load, torch=_Overlay(torch, _guards=guards))
        return load(reader, *map(_with_fast_path, self._args), **self._kwargs)


def _with_fast_path(argument: Any) -> Any:
    """If `argument` is torch's own `weights_only` pickle module, return a view of it that tries `unpickle_plain`."""
    if argument is not _weights_only_unpickler or not hasattr(argument, "_get_allowed_globals"):
        return argument
    if getattr(argument.Unpickler.load, "__globals__", None) is not vars(argument):  # A library has replaced it.
        return argument
    return _Overlay(argument, Unpickler=_fast_unpickler(argument.Unpickler))


@functools.cache
def _fast_unpickler(unpickler: Any) -> type:
    class FastUnpickler(unpickler):  # type: ignore[misc]
        def __init__(self, file: io.BytesIO, **options: Any) -> None:
            super().__init__(file, **options)
            self._data = file.getvalue()

        def load(self) -> Any:
            try:
                return unpickle_plain(self._data, *_plain_globals(), self.persistent_load)
            except NotPlainError as reason:
                debug("leaving a pickle to torch: %s", reason)
            return super().load()

    return FastUnpickler


def _plain_globals() -> tuple[dict[bytes, object], dict[int, Callable[..., Any]]]:
    """Return the `names` and `functions` for `unpickle_plain`. Each is taken from torch's own list of safe globals."""
    allowed = _weights_only_unpickler._get_allowed_globals()
    names = {line: allowed[name] for line, name in _plain_names().items() if name in allowed}
    functions = {id(allowed[name]): allowed[name] for name in _PLAIN_FUNCTIONS if name in allowed}
    rebuild: Any = allowed.get(_PLAIN_FUNCTIONS[0])
    is_torchs = getattr(rebuild, "__globals__", None) is vars(torch._utils)
    if is_torchs and "_restore_device_fake_mode" in rebuild.__code__.co_names and not torch._guards.detect_fake_mode():
        quicker = {"_restore_device_fake_mode": lambda tensor: tensor, "_rebuild_tensor": _tensor_rebuilder()}
        functions[id(rebuild)] = _with_globals(rebuild, **quicker)
    return names, functions


def _tensor_rebuilder() -> Callable[..., torch.Tensor]:
    """Return torch's `_rebuild_tensor` for one load. `new` takes a fifth of the time of its `torch.empty`."""
    original: Any = torch._utils._rebuild_tensor
    if getattr(original, "__globals__", None) is not vars(torch._utils):  # A library has replaced it.
        return cast(Callable[..., torch.Tensor], original)
    empty = functools.cache(lambda dtype: torch.empty(0, dtype=dtype, device=CPU))

    def rebuild(typed: Any, *view: Any) -> Any:
        storage = typed._untyped_storage
        return empty(typed.dtype).new().set_(storage, *view) if storage.device == CPU else original(typed, *view)

    return rebuild


@functools.cache
def _plain_names() -> dict[bytes, str]:
    types_of_storage = [f"torch.{kind.__name__}" for kind in _storage_types().values()]
    names = [*_PLAIN_FUNCTIONS, *types_of_storage, *map(str, _storage_types())]
    return {"{}\n{}\n".format(*name.rsplit(".", 1)).encode(): name for name in names}


LoadArchive = Callable[[TorchArchive], Any]
"""Takes over a load once torch has opened its zip archive, and returns the loaded object."""

CheckTorchScript = Callable[[BinaryIO, int], object]
"""Is given the file and the archive's offset in it, before `torch.load` passes them on to `torch.jit.load`."""


def can_hook_load() -> bool:
    """Return whether `torch.load` is built in the way that `hooked_load` and `hook_every_load` rely on."""
    load = unguarded("load")
    return (
        _mentions(load, "_load", "_is_torchscript_zip", "opened_file", "orig_position")
        and _mentions(unguarded("_load"), "get_storage_from_record", "_typed_storage", "_untyped_storage")
        and _mentions(unguarded("_is_torchscript_zip"))
    )


def hooked_load(load_archive: LoadArchive, check_torchscript: CheckTorchScript) -> Callable[..., Any]:
    """Return a private copy of `torch.load` that calls the two hooks."""
    return _with_globals(unguarded("load"), **_load_hooks(load_archive, check_torchscript))


def hook_every_load(load_archive: LoadArchive, check_torchscript: CheckTorchScript) -> None:
    """Make `torch.load` itself call the two hooks.

    The function is not replaced. So its signature, its defaults, the lines that its warnings point to, and names that
    were bound by `from torch import load` all stay as they are.
    """
    vars(serialization).update(_load_hooks(load_archive, check_torchscript))


def after_every_load(callback: Callable[[Any, BaseException | None], object]) -> None:
    """Call `callback(file, error)` as `torch.load` leaves the `with` block that holds its file open."""

    def with_callback(original: Callable[..., Any]) -> Callable[..., Any]:
        def __exit__(self: Any, kind: object, error: BaseException | None, traceback: object) -> Any:
            try:
                callback(self.file_like, error)
            finally:
                original(self, kind, error, traceback)

        return __exit__

    for opener in (serialization._open_file, serialization._open_buffer_reader):
        opener.__exit__ = with_callback(opener.__exit__)  # type: ignore[method-assign]


def _load_hooks(load_archive: LoadArchive, check_torchscript: CheckTorchScript) -> dict[str, Callable[..., Any]]:
    """Return replacements for two functions that `torch.load` calls. Other callers get torch's behaviour."""
    original_load, original_is_torchscript = unguarded("_load"), unguarded("_is_torchscript_zip")

    @functools.wraps(original_load)
    def load(zip_file: Any, *args: Any, **kwargs: Any) -> Any:
        if (opened := _file_being_loaded(sys._getframe(1))) is None:
            return original_load(zip_file, *args, **kwargs)
        return load_archive(TorchArchive(*opened, zip_file, args, kwargs))

    @functools.wraps(original_is_torchscript)
    def is_torchscript(zip_file: Any) -> Any:
        if (answer := original_is_torchscript(zip_file)) and (opened := _file_being_loaded(sys._getframe(1))):
            check_torchscript(*opened)
        return answer

    return {"_load": load, "_is_torchscript_zip": is_torchscript}


def _file_being_loaded(caller: types.FrameType) -> tuple[BinaryIO, int] | None:
    """If `caller` is `torch.load`, return its file and the archive's offset. torch's C++ reader exposes neither."""
    if (caller.f_globals.get("__name__"), caller.f_code.co_name) != ("torch.serialization", "load"):
        debug("not verifying an archive that %s reads through torch's private functions", caller.f_code.co_name)
        return None
    return caller.f_locals["opened_file"], caller.f_locals["orig_position"]


@functools.cache
def _mentions(function: object, *names: str) -> bool:
    """Return whether `function` is defined in `torch.serialization`, and it or an inner function uses all `names`."""
    if not isinstance(function, types.FunctionType) or function.__globals__ is not vars(serialization):
        return False
    codes = [code for code in (function.__code__, *function.__code__.co_consts) if isinstance(code, types.CodeType)]
    return {name for code in codes for name in code.co_names + code.co_varnames}.issuperset(names)


def _with_globals(function: Any, **names: object) -> Callable[..., Any]:
    """Return a copy of `function` in which some global names have other values."""
    copy = types.FunctionType(function.__code__, function.__globals__ | names, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


class _Overlay:
    """A view of an object in which some attributes are replaced."""

    def __init__(self, original: object, **replaced: object) -> None:
        self._original = original
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(self._original, name)
        return value


class _StorageAsTensor:
    """Stands in for the tensor that torch's reader returns, of which `torch.load` takes only the storage."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._untyped_storage = storage

    def _typed_storage(self) -> "_StorageAsTensor":
        return self
