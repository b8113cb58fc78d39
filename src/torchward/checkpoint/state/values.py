"""Nested values: walking them, and converting them to and from the types that `weights_only` can load."""

import copy
import io
import pickle
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchward.checkpoint.internals import dtensor_module
from torchward.serialization import internals

KeyPath = tuple[Any, ...]
"""The keys and indices that lead from `state` to a value."""

Conversion = tuple[KeyPath, str, Any]
"""A value that was stored as another type: its path, its original kind, and what else is needed to rebuild it."""

SCALARS = frozenset({bool, int, float, str})
_ALWAYS_LOADABLE = SCALARS | {type(None), torch.dtype, torch.Size}
_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float, str)}


def describe(path: KeyPath) -> str:
    """Return a path as the user would write it: `state['nets'][1]`."""
    return "state" + "".join(f"[{key!r}]" for key in path)


def is_container(value: object) -> bool:
    return isinstance(value, dict) or type(value) in (list, tuple, deque)


def is_scalar_sequence(value: Any) -> bool:
    """Return whether `value` is a sequence of numbers or strings. These can be long, so nothing walks through them."""
    return type(value) in (list, tuple, deque) and SCALARS.issuperset(map(type, value))


def is_array(value: Any) -> bool:
    """Return whether `value` is a numpy array of numbers."""
    numpy = sys.modules.get("numpy")
    return numpy is not None and type(value) is numpy.ndarray and value.dtype.kind in "biufc"


def is_sharded(value: object) -> bool:
    """Return whether `value` is a `DTensor`, without the second that importing the class takes."""
    return isinstance(value, getattr(dtensor_module(), "DTensor", ()))


def is_dense(value: Any) -> bool:
    """Return whether `value` is an ordinary tensor with data, or a `DTensor`."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return value.layout is torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)
    return is_sharded(value)


def local_part(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a `DTensor`, or any other tensor whole, without its autograd history."""
    part: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()
    return part


def items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, Mapping) else enumerate(container))


def walk(container: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and the value of everything in `container`, at any depth, apart from numbers and strings."""
    for key, value in () if is_scalar_sequence(container) else items(container):
        if type(value) not in SCALARS:
            yield (*path, key), value
            if is_container(value) and not hasattr(value, "load_state_dict"):
                yield from walk(value, (*path, key))


def rebuild(container: Any, change: Callable[[Any, Any], Any]) -> Any:
    """Return a container of the same type, with `change(key, value)` in place of each value."""
    if isinstance(container, dict):
        rebuilt = copy.copy(container)  # This keeps the attributes of a module's state_dict.
        for key, value in container.items():
            rebuilt[key] = change(key, value)
        return rebuilt
    changed = (change(key, value) for key, value in enumerate(container))
    return deque(changed, container.maxlen) if type(container) is deque else type(container)(changed)


def transform(value: Any, change: Callable[[KeyPath, Any], Any], path: KeyPath = ()) -> Any:
    """Return `value` with `change(path, leaf)` in place of each leaf. A sequence of scalars is one leaf."""
    if not is_container(value) or is_scalar_sequence(value):
        return change(path, value)
    return rebuild(value, lambda key, item: transform(item, change, (*path, key)))


def find(value: Any, path: KeyPath) -> Any:
    """Return the value at `path`, or None."""
    for key in path:
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, list | tuple | deque) and isinstance(key, int) and 0 <= key < len(value):
            value = value[key]
        else:
            return None
    return value


def to_loadable(value: Any, path: KeyPath, conversions: list[Conversion], *, record_devices: bool = False) -> Any:
    """Return `value` in types that `weights_only` loads, and append what was changed to `conversions`.

    Raises:
        TypeError: The next start could not load a part of `value`.
    """
    if type(value) in _ALWAYS_LOADABLE:
        return value
    if isinstance(value, torch.Tensor):
        if record_devices and value.device.type not in ("cpu", "meta"):
            conversions.append((path, "device", str(value.device)))
        if type(value) not in (torch.Tensor, torch.nn.Parameter) and not is_sharded(value):
            _require_loadable(value, path)
        return value
    if (converted := _convert(value)) is not None:
        value, kind, detail = converted
        conversions.append((path, kind, detail))
    if not is_container(value):
        if type(value) not in SCALARS and not isinstance(value, torch.Tensor):
            _require_loadable(value, path)
        return value
    if is_scalar_sequence(value):
        return copy.copy(value)
    if isinstance(value, dict) and not (type(value) in (dict, OrderedDict) and SCALARS.issuperset(map(type, value))):
        _require_loadable(rebuild(value, lambda key, item: None), path)
    return rebuild(value, lambda key, item: to_loadable(item, (*path, key), conversions, record_devices=record_devices))


def from_loadable(value: Any, conversions: list[Conversion]) -> Any:
    """Undo the type changes of `to_loadable`. Tensors stay on the device that they are on."""
    by_path = {tuple(path): (kind, detail) for path, kind, detail in conversions if kind != "device"}
    ancestors = {path[:length] for path in by_path for length in range(len(path))}

    def revert(value: Any, path: KeyPath) -> Any:
        if path in ancestors and is_container(value):
            value = rebuild(value, lambda key, item: revert(item, (*path, key)))
        return _revert(value, *by_path[path]) if path in by_path else value

    return revert(value, ())


def _convert(value: Any) -> tuple[Any, str, Any] | None:
    if type(value) is deque:
        return list(value), "deque", value.maxlen
    if type(value) is set and torch.__version__ < "2.5":  # Its `weights_only` refuses sets.
        return list(value), "set", None
    if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
        return dict(value), "defaultdict", getattr(value.default_factory, "__name__", None)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.generic) and value.dtype.kind in "biufcU":
        return value.item(), "numpy-scalar", value.dtype.str
    if is_array(value):
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C")), "numpy-array", None
    return None


def _revert(value: Any, kind: str, detail: Any) -> Any:
    if kind == "deque":
        return deque(value, detail)
    if kind == "set":
        return set(value)
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[detail], value)
    if kind == "numpy-array":
        return value.numpy()
    import numpy

    return numpy.dtype(detail).type(value)


def _require_loadable(value: object, path: KeyPath) -> None:
    """Try a save and a load in memory, so that classes allowed with `add_safe_globals` pass."""
    file = io.BytesIO()
    try:
        internals.unguarded("save")(value, file)
        file.seek(0)
        internals.unguarded("load")(file, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError, NotImplementedError) as error:
        what = "a dict whose type or keys" if isinstance(value, dict) else f"a {type(value).__qualname__}, which"
        raise TypeError(
            f"{describe(path)} is {what} torch.load(weights_only=True) would refuse when the job resumes. Use tensors, "
            "numbers, strings, lists and dicts, give it state_dict() and load_state_dict(), or allow its class with "
            "torch.serialization.add_safe_globals."
        ) from error
