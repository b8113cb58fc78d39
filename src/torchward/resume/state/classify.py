"""Choosing the kind of an object, and with it where the walk over a job's objects ends."""

import contextvars
import enum
import functools
import io
import logging
import queue
import sys
import threading
import weakref
from contextlib import suppress
from types import BuiltinFunctionType, CellType, FunctionType, GeneratorType, MethodType
from typing import Any

import torch

from torchward.checkpoint.state import rng, values
from torchward.resume import frameworks, internals
from torchward.resume.loops import sources
from torchward.resume.state import loaders, packing
from torchward.resume.state.kind import ObjectKind
from torchward.resume.state.kinds import foreign, iterators, libraries, objects, parallel, process, tensors

_STANDARD_LIBRARY_STATE = frozenset(
    {"builtins", "collections", "types", "functools", "itertools", "array", "datetime", "decimal", "fractions"}
    | {"pathlib", "uuid", "re", "dataclasses", "random", "statistics", "queue", "configparser", "zlib"}
    | {"multiprocessing.sharedctypes", *foreign.HASH_MODULES}
)
_CONNECTIONS = (("multiprocessing.connection", "Connection"), ("multiprocessing.queues", "Queue"))
_COUNTED_ITERATORS = ("dict_", "odict_", "set_", "_deque_")

ALL_KINDS: dict[str, ObjectKind] = {
    kind.name: kind
    for module in (objects, tensors, iterators, foreign, libraries, packing, parallel, process)
    for kind in (each() for each in vars(module).values() if isinstance(each, type) and issubclass(each, ObjectKind))
}


def kind_of(value: Any) -> ObjectKind:
    name = _name_by_type(type(value))  # type: ignore[arg-type]
    return ALL_KINDS[name if isinstance(name, str) else name(value)]


@functools.cache
def _name_by_type(kind: type) -> Any:
    """Return the name of a kind, or a function that takes the object and returns one."""
    numpy = sys.modules.get("numpy")
    module, name = objects.type_name(kind)
    exact = {FunctionType: "Function", MethodType: "Method", CellType: "Cell", GeneratorType: "Generator"}
    exact |= {str: "Text", bytes: "Text", weakref.ref: "WeakReference", torch.UntypedStorage: "Storage"}
    exact |= {contextvars.ContextVar: "ContextVariable"}
    if kind in exact:
        return exact[kind]
    if issubclass(kind, torch.Tensor):
        return _tensor_kind
    if numpy and issubclass(kind, numpy.ndarray):
        return _array_kind
    if numpy and issubclass(kind, numpy.generic):
        return "ArrayScalar"
    if issubclass(kind, type):
        return _class_kind
    if issubclass(kind, enum.Enum | torch.dtype | torch.layout | torch.memory_format):
        return "Named"
    if kind is BuiltinFunctionType:
        return lambda value: "Named" if isinstance(value.__self__, type(sys) | None) else "External"
    if issubclass(kind, io.IOBase):
        return _file_kind
    if kind is bytearray or any(each.__module__ == "_ctypes" for each in kind.__mro__):
        return _memory_kind
    if any(objects.type_name(each) in _CONNECTIONS for each in kind.__mro__):
        return "Connection"
    if issubclass(kind, queue.Queue):
        return lambda value: "Connection" if foreign.brings_data_from_thread(value) else "Instance"
    if module.startswith("pandas") and any(each.__name__ == "Index" for each in kind.__mro__):
        return lambda value: "Value" if foreign.reduce_value(value) else "Opaque"  # Its attributes are caches in C.
    if (module, name) == ("sqlite3", "Connection"):
        return _database_kind
    if any(objects.type_name(each) == ("torchmetrics.metric", "Metric") for each in kind.__mro__):
        return "Metric"
    if any(objects.type_name(each) == ("PIL.Image", "Image") for each in kind.__mro__):
        return "Image"
    if (module, name) == ("concurrent.futures._base", "Future"):
        return lambda value: "Future" if process.has_result(value) else "External"
    if issubclass(kind, logging.Filterer) and sources.is_users_module(module):
        return "UserLogger"
    if kind is threading.Event:
        return "Event"
    if issubclass(kind, threading.local):
        return "ThreadLocal"
    if module == "functools" and hasattr(kind, "cache_info"):
        return lambda value: "CachedFunction" if sources.is_users_module(objects.type_name(value)[0]) else "External"
    if kind is torch.ScriptModule:
        return "ScriptModule"
    if any(each.__module__.startswith("tqdm.") and each.__name__ == "tqdm" for each in kind.__mro__):
        return "ProgressBar"
    return functools.partial(_instance_kind, _default_kind(kind, module, name))


def may_be_created(kind: type) -> bool:
    """An instance of a class such as `Popen` acts on the machine when it is freed, so no snapshot may make one."""
    return _default_kind(kind, *objects.type_name(kind)) != "External"


def _default_kind(kind: type, module: str, name: str) -> str:
    package, base = module.partition(".")[0], objects.builtin_base(kind)
    is_users = sources.is_users_module(module)
    is_external = any(module == each or module.startswith(each + ".") for each in libraries.EXTERNAL_PACKAGES)
    if package in sys.stdlib_module_names and module != "__main__":
        is_external = not {package, module} & _STANDARD_LIBRARY_STATE and (module, name) != ("argparse", "Namespace")
    if is_users:  # A user's subclass of a logger or a thread holds its base class's connections.
        bases = [each for each in kind.__mro__ if each.__module__ in ("logging", "threading", "argparse")]
        is_external = any(each.__name__ != "Namespace" and each.__name__[0] != "_" for each in bases)
    if (is_external or frameworks.is_reporting(kind)) and not issubclass(kind, torch.nn.Module | torch.Generator):
        return "External"
    if base is not None:
        return "Tuple" if base in (tuple, frozenset) else "Instance"
    if package in ("builtins", "itertools", "collections", "_collections") and hasattr(kind, "__next__"):
        is_counted = name.startswith(_COUNTED_ITERATORS)
        return "CountedIterator" if is_counted else "RangeIterator" if "range" in name else "BuiltinIterator"
    return "Opaque"


def _instance_kind(default: str, value: Any) -> str:
    if default == "Instance" and issubclass(type(value), torch.nn.Module) and internals.is_parallel(value):
        return "ParallelModule"
    if default == "Instance":
        return "LoaderIterator" if loaders.epoch_of(value) else default
    if default == "BuiltinIterator":
        return "BuiltinIterator" if iterators.reduce_iterator(value) else "Opaque"
    if default != "Opaque":
        return default
    if rng.is_generator(value):
        return "RandomGenerator"
    if foreign.reduce_value(value):
        return "Value"
    # Rust extensions report `builtins` as their module, but their classes are made at run time.
    is_pythons = type(value).__module__ == "builtins" and not type(value).__flags__ & objects.IS_HEAP_TYPE
    is_machinery = is_pythons or type(value).__module__ in ("functools", "re", "types")
    if is_machinery or isinstance(value, BaseException):
        return "External"
    return "Singleton" if foreign.singleton_name(value) else "Opaque"


def _file_kind(file: Any) -> str:
    with suppress(OSError, ValueError, AttributeError):
        if isinstance(file, io.StringIO | io.BytesIO) and not file.closed:
            return "Memory"
        if isinstance(file.name, str) and file.mode in ("r", "rt", "rb") and file.seekable():
            return "InputFile" if iterators.reading_position(file) else "IteratedFile"
    return "External"


def _memory_kind(value: Any) -> str:
    """Addresses mean nothing in another process."""
    with suppress(TypeError):
        if not set(memoryview(value).format) & set("&PXOzZ"):
            return "Memory"
    return "External"


def _database_kind(connection: Any) -> str:
    with suppress(sys.modules["sqlite3"].Error):
        if not connection.execute("pragma database_list").fetchone()[2]:
            return "Opaque"  # It is in memory.
    return "External"


def _tensor_kind(tensor: Any) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "External"
    if values.is_sharded(tensor):
        return "ShardedTensor"
    return "Tensor" if tensors.is_plain_tensor(tensor) else "SpecialTensor"


def _array_kind(array: Any) -> str:
    if array.dtype.hasobject:
        return "ObjectArray"
    return (
        "MappedArray" if tensors.is_mapped_file(array) else "ArrayView" if tensors.is_view_of_array(array) else "Array"
    )


def _class_kind(kind: Any) -> str:
    is_users = sources.is_users_module(objects.type_name(kind)[0])
    return "UserClass" if is_users and not issubclass(kind, enum.Enum) else "Named"
