"""Objects that keep their state in C or outside the process. Some can be rebuilt, and the rest can only be watched."""

import copyreg
import importlib
import io
import pickle
import queue
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import BuiltinFunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

import torch

from torchward.checkpoint import internals as checkpoint_internals
from torchward.resume import internals
from torchward.resume.loops import sources
from torchward.resume.state import pickling
from torchward.resume.state.kind import MISSING, CannotRestore, Materials, ObjectKind, SavedObject, Slots, is_scalar
from torchward.resume.state.kinds import tensors
from torchward.resume.state.kinds.objects import attributes_of, find_by_name, set_attributes, type_name

# The only callables that a restore calls by name. None of them runs code that it is given, or touches a file.
_VALUE_CLASSES = (
    *(f"builtins.{name}" for name in ("range", "slice", "int", "float", "str", "list", "dict", "set")),
    *("array.", "datetime.", "decimal.Decimal", "fractions.Fraction", "pathlib.", "functools.partial", "re._compile"),
    *("torch.Size", "torch.device", "torch.return_types.", "numpy.dtype", "numpy.random.bit_generator."),
    *("pandas._libs.internals.", "pandas._libs.arrays.", "pandas._libs.tslibs.", "pandas.core.internals.managers."),
    *("pandas.core.indexes.", "pandas.core.arrays.", "pandas.core.dtypes.", "pandas.arrays.", "pandas.StringDtype"),
    *(f"pandas.{name}" for name in ("Index", "RangeIndex", "MultiIndex", "DatetimeIndex", "Timestamp", "Timedelta")),
)
HASH_MODULES = ("_hashlib", "_blake2", "_sha3")
_RECEIVING = ("multiprocessing.connection:Connection.recv", "multiprocessing.queues:Queue.get", "queue:Queue.get")

_messages_received: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_fed_by_thread: "weakref.WeakSet[Any]" = weakref.WeakSet()


def count_messages() -> None:
    """A loop that receives from another process, such as a vector of environments, depends on that one's state."""
    import multiprocessing.queues  # noqa: F401

    def put(original: Callable[..., Any], target: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is not threading.main_thread():
            _fed_by_thread.add(target)
        return original(target, *args, **kwargs)

    def receive(original: Callable[..., Any], source: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is threading.main_thread():
            _messages_received[source] = _messages_received.get(source, 0) + 1
        return original(source, *args, **kwargs)

    checkpoint_internals.wrap(_RECEIVING, receive)
    checkpoint_internals.wrap("queue:Queue.put", put)


def brings_data_from_thread(source: Any) -> bool:
    """Its items would cover the replay, while the thread that makes them starts from the beginning."""
    return source in _fed_by_thread and source in _messages_received


class NamedKind(ObjectKind):
    """A constant that is found by its name: a library's class, a member of an enum, a dtype or a function in C."""

    is_mutable = False

    def fingerprint(self, value: Any) -> Any:
        if isinstance(value, torch.dtype | torch.layout | torch.memory_format):
            return "torch", str(value).rpartition(".")[2]
        if isinstance(value, BuiltinFunctionType):
            return str(value.__module__), value.__name__
        if isinstance(value, type):
            return type_name(value)
        module, name = type_name(type(value))
        return module, name, value.value if is_scalar(value.value) else None, value.name

    def create(self, materials: Materials) -> Any:
        name = materials.saved.payload
        if materials.live is not MISSING and self.fingerprint(materials.live) == name:
            return materials.live
        if len(name) > 2:
            members: Any = materials.find_type(name[:2])
            return members.__members__[name[3]] if name[3] in members.__members__ else members(name[2])
        found = find_by_name(name)
        if found is MISSING or not (_is_harmless(found, name) or sources.is_users_module(name[0])):
            raise CannotRestore("it is a library's class or function that the set-up does not use")
        return found


def singleton_name(value: Any) -> str | None:
    """Return the name under which pickle finds a constant such as `pandas.NA` or `numpy.exp`."""
    with suppress(Exception):  # A class's own `__reduce__` may raise anything.
        if type(name := value.__reduce_ex__(3)) is str:  # With protocol 0 or 1, pybind11 aborts the process.
            return name
    return None


class SingletonKind(ObjectKind):
    is_mutable = False

    def fingerprint(self, value: Any) -> Any:
        return singleton_name(value)

    def create(self, materials: Materials) -> Any:
        package = materials.saved.type_name[0].partition(".")[0]
        known = vars(sys.modules[package]).get(materials.saved.payload) if package in ("numpy", "pandas") else None
        for found in (materials.live, known):
            if singleton_name(found) == materials.saved.payload:
                return found
        raise CannotRestore("it is a library's constant that the set-up does not use")


def _is_harmless(found: Any, name: tuple[str, str]) -> bool:
    """A snapshot can put this where the script will call it, as a hook for example."""
    if isinstance(found, type) and name[0] != "numpy":
        parts = (torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.Tensor)
        return issubclass(found, parts) or _is_value_class(".".join(name))
    return name[0] in ("torch", "torch._C._nn", "numpy", "math") or _is_value_class(".".join(name))


def _is_value_class(name: str) -> bool:
    return any(name == each or (each.endswith(".") and name.startswith(each)) for each in _VALUE_CLASSES)


def reduce_value(value: Any) -> tuple[Any, ...] | None:
    """Return pickle's recipe for a value such as a date, a path or a `partial`, or None for any other object."""
    with suppress(Exception):  # A class's own `__reduce__` may raise anything.
        reducer: Any = copyreg.dispatch_table.get(type(value))
        factory, arguments, *state = reducer(value) if reducer else value.__reduce_ex__(3)
        name = ".".join(type_name(factory))
        if _is_value_class(name) and not any(state[1:]):
            return type_name(factory), arguments, state[0] if state else None
    return None


class ValueKind(ObjectKind):
    """An object that is rebuilt from pickle's recipe, by one of a few harmless classes."""

    is_mutable = False

    def slots(self, value: Any) -> Slots:
        _, arguments, state = reduce_value(value) or (None, (), None)
        parts = enumerate(state) if type(state) is tuple else [("whole", state)]
        return dict(enumerate(arguments)) | {f"state {index}": each for index, each in parts}

    def fingerprint(self, value: Any) -> Any:
        return (reduce_value(value) or (None,))[0]

    def create(self, materials: Materials) -> Any:
        name, slots = materials.saved.payload, materials.slots()
        if not _is_value_class(".".join(name)) or (factory := find_by_name(name)) is MISSING:
            raise CannotRestore("its class cannot be found")
        if any(each is MISSING for each in slots.values()):
            if name[0] != "functools":
                raise CannotRestore("a part of it cannot be restored")
            return MISSING
        value = factory(*(each for key, each in slots.items() if type(key) is int))
        state = slots.get("state whole", tuple(each for key, each in slots.items() if type(key) is str))
        if state is not None:
            value.__setstate__(state)
        return value


class ExternalKind(ObjectKind):
    """A file, a logger, a thread or the like. It is no part of the training state, so the resumed job keeps its own."""

    def fingerprint(self, value: Any) -> Any:
        """Return a size for those that a script might use as a store, so that a change can be reported."""
        kind = type(value)  # `isinstance` raises for a dead proxy.
        if issubclass(kind, weakref.WeakKeyDictionary | weakref.WeakValueDictionary | weakref.WeakSet):
            return len(value)
        if kind is queue.SimpleQueue:
            return value.qsize()
        if kind is ExitStack:
            return len(value._exit_callbacks)
        with suppress(OSError, ValueError, EOFError):
            if kind.__module__ == "multiprocessing.managers" and kind.__name__.endswith("Proxy"):
                return (
                    len(value) if hasattr(kind, "__len__") else repr(value.get()) if "Value" in kind.__name__ else None
                )
            if kind.__module__ == "tempfile" and hasattr(value, "tell"):
                return value.tell()
            if kind in (io.TextIOWrapper, io.BufferedRandom) and type(value.name) is int and value.readable():
                return value.tell()  # A `TemporaryFile` has no name.
        return None

    def create(self, materials: Materials) -> Any:
        return MISSING


class MemoryKind(ObjectKind):
    """A `StringIO`, a `BytesIO`, or a writable buffer such as a `bytearray` or a `multiprocessing.Value`."""

    def fingerprint(self, value: Any) -> Any:
        contents, position = self.payload(value, [])
        return hash(contents), position

    def payload(self, value: Any, _: list[torch.Tensor], /) -> Any:
        if isinstance(value, io.StringIO | io.BytesIO):
            return value.getvalue(), value.tell()
        return bytes(memoryview(value)), 0

    def create(self, materials: Materials) -> Any:
        kind = materials.find_type(materials.saved.type_name)
        if kind not in (io.StringIO, io.BytesIO, bytearray):
            raise CannotRestore("it is shared memory that the set-up does not make")
        return kind()

    def load(self, value: Any, materials: Materials) -> None:
        contents, position = materials.saved.payload
        if isinstance(value, io.StringIO | io.BytesIO):
            value.seek(value.truncate(0))
            value.write(contents)
            value.seek(position)
        else:
            (value if isinstance(value, bytearray) else memoryview(value).cast("B"))[:] = contents


class ImageKind(ObjectKind):
    """A PIL image, such as a frame of an animation that the script writes at its end."""

    def fingerprint(self, value: Any) -> Any:
        # An image from a file is decoded on first use. That is no change, so take it to be the file's.
        return getattr(value, "filename", None) or hash(self.payload(value, []))

    def payload(self, value: Any, _: list[torch.Tensor], /) -> Any:
        try:
            return value.mode, value.size, value.tobytes(), bytes(value.getpalette() or ())
        except (OSError, ValueError, AssertionError, AttributeError):  # It has been closed.
            return None

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return False

    def create(self, materials: Materials) -> Any:
        payload = materials.saved.payload
        return importlib.import_module("PIL.Image").new(*payload[:2]) if payload else MISSING

    def load(self, value: Any, materials: Materials) -> None:
        mode, size, pixels, palette = materials.saved.payload
        if (value.mode, value.size) != (mode, size):
            raise CannotRestore("the image has another size or mode")
        value.frombytes(pixels)
        if palette:
            value.putpalette(palette)


class OpaqueKind(ObjectKind):
    """An object with state in C. Its pickle or its properties show whether it changes, but cannot restore it safely."""

    is_opaque = True
    reason = "it keeps its state in compiled code"

    def slots(self, value: Any) -> Slots:
        return attributes_of(value)

    def fingerprint(self, value: Any) -> Any:
        """Return None if the object shows nothing."""
        if (checksum := _checksum(value)) is not None:
            return checksum
        shown = [value.digest()] if type(value).__module__ in HASH_MODULES else []
        for name in (name for name in dir(type(value)) if not name.startswith("_")):
            if isinstance(getattr(type(value), name, None), property | GetSetDescriptorType | MemberDescriptorType):
                with suppress(Exception):  # A property may raise anything.
                    shown.append(_checksum(getattr(value, name)))
        return _checksum(shown) if shown else None

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return bool(self.fingerprint(live) == saved.payload)

    def create(self, materials: Materials) -> Any:
        if materials.saved.payload is None:  # A handle, such as a database connection, that is opened on demand.
            return MISSING
        raise CannotRestore(self.reason)

    def fill(self, value: Any, slots: Slots) -> None:
        if slots:
            set_attributes(value, slots)

    def load(self, value: Any, materials: Materials) -> None:
        if self.fingerprint(value) != materials.saved.payload:
            raise CannotRestore(self.reason)


class ConnectionKind(OpaqueKind):
    reason = "it brings data from another process or thread, whose state is not saved"

    def slots(self, value: Any) -> Slots:
        return {}

    def fingerprint(self, value: Any) -> Any:
        return _messages_received.get(value, 0)

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return not saved.payload

    def create(self, materials: Materials) -> Any:
        return super().create(materials) if materials.saved.payload else MISSING


class IteratedFileKind(OpaqueKind):
    """A text file cannot tell its position while a `for` loop reads it. The position of its buffer is near it."""

    reason = "it is a file that is being iterated, and does not tell its position"

    def slots(self, value: Any) -> Slots:
        return {}

    def fingerprint(self, value: Any) -> Any:
        return value.name, value.buffer.tell()


def _checksum(value: Any) -> int | None:
    pickler = pickling.ChecksumPickler(_reduce_without_tensors)
    pickler.fast = True  # Without its memo, pickle gives equal objects equal bytes in every process.
    return pickler.checksum(value)


def _reduce_without_tensors(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return int, (tensors.checksum(value),)
    if isinstance(value, torch.nn.Module):
        raise pickle.PicklingError
    return NotImplemented


class ScriptModuleKind(ObjectKind):
    """The compiled half of a `torch.jit` module, which holds its parameters."""

    def slots(self, value: Any) -> Slots:
        return internals.script_module_attributes(value)

    def fill(self, value: Any, slots: Slots) -> None:
        now = self.slots(value)
        for name, each in slots.items():
            if now.get(name) is not each:
                value.setattr(name, each)
