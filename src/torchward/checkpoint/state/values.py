"""Nested values: walking them, and making them fit to load under `weights_only` and come back as they were."""

import copy
import io
import pickle
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchward.serialization import internals

Path = tuple[Any, ...]
Conversion = tuple[Path, str, Any]
"""Where a value was stored as another type, the kind of value that it was, and what else it takes to rebuild it."""

_PLAIN = frozenset({type(None), bool, int, float, str, torch.dtype, torch.Size})
_PLAIN_KEYS = frozenset({str, int})
_FACTORIES = {factory.__name__: factory for factory in (list, dict, set, int, float, str)}


def name_of(path: Path) -> str:
    return "state" + "".join(f"[{key!r}]" for key in path)


def is_container(value: object) -> bool:
    return isinstance(value, dict) or type(value) in (list, tuple)


def items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, Mapping) else enumerate(container))


def rebuild(container: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A container of the same type, with `change(key, value)` in the place of each value."""
    if not isinstance(container, dict):
        return type(container)(change(key, value) for key, value in enumerate(container))
    rebuilt = copy.copy(container)  # Keeps the `_metadata` of a module's state.
    for key, value in container.items():
        rebuilt[key] = change(key, value)
    return rebuilt


def transform(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """`value` with `change(path, leaf)` in the place of each leaf."""
    if not is_container(value):
        return change(path, value)
    return rebuild(value, lambda key, item: transform(item, change, (*path, key)))


def find(value: Any, path: Path) -> Any:
    """What is at `path`, or None."""
    for key in path:
        if isinstance(value, Mapping):
            value = value.get(key)
        elif isinstance(value, list | tuple | deque) and isinstance(key, int) and key < len(value):
            value = value[key]
        else:
            return None
    return value


def to_loadable(value: Any, path: Path, conversions: list[Conversion], *, note_devices: bool) -> Any:
    """`value` in types that `weights_only` allows. Raises now for one that the next start could not load."""

    def convert(value: Any, path: Path) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            if note_devices and value.device.type not in ("cpu", "meta"):
                conversions.append((path, "device", str(value.device)))
            if type(value) not in (torch.Tensor, torch.nn.Parameter) and not is_sharded(value):
                _require_loadable(value, path)
            return value
        if (converted := _convert(value)) is not None:
            value, kind, detail = converted
            conversions.append((path, kind, detail))
        if not is_container(value):
            _require_loadable(value, path)
            return value
        if isinstance(value, dict) and not (type(value) in (dict, OrderedDict) and _has_plain_keys(value)):
            _require_loadable(rebuild(value, lambda key, item: None), path)
        return rebuild(value, lambda key, item: convert(item, (*path, key)))

    return convert(value, path)


def from_loadable(value: Any, conversions: list[Conversion]) -> Any:
    """The inverse of `to_loadable`."""
    by_path = {tuple(path): (kind, detail) for path, kind, detail in conversions}
    on_the_way = {path[:length] for path in by_path for length in range(len(path))}

    def revert(value: Any, path: Path) -> Any:
        if path in on_the_way and is_container(value):
            value = rebuild(value, lambda key, item: revert(item, (*path, key)))
        return _revert(value, *by_path[path]) if path in by_path else value

    return revert(value, ())


def is_sharded(value: object) -> bool:
    """Whether `value` is a `DTensor`. Importing that takes a second, and a job that has one has done it."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    return _PLAIN_KEYS.issuperset(map(type, value))


def _convert(value: Any) -> tuple[Any, str, Any] | None:
    if type(value) is deque:
        return list(value), "deque", value.maxlen
    if type(value) is defaultdict and value.default_factory in _FACTORIES.values():
        return dict(value), "defaultdict", getattr(value.default_factory, "__name__", None)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.generic) and value.dtype.kind in "biufcU":
        return value.item(), "numpy-scalar", value.dtype.str
    if numpy is not None and type(value) is numpy.ndarray and value.dtype.kind in "biufc":
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), order="C")), "numpy-array", None
    return None


def _revert(value: Any, kind: str, detail: Any) -> Any:
    if kind == "deque":
        return deque(value, detail)
    if kind == "defaultdict":
        return defaultdict(_FACTORIES[detail], value)
    if kind == "numpy-array":
        return value.numpy()
    if kind == "numpy-scalar":
        import numpy

        return numpy.dtype(detail).type(value)
    return value


def _require_loadable(value: object, path: Path) -> None:
    """Asks torch itself, so that `add_safe_globals` counts."""
    file = io.BytesIO()
    try:
        internals.unguarded("save")(value, file)
        file.seek(0)
        internals.unguarded("load")(file, map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        what = "a dict whose type or keys" if isinstance(value, dict) else f"a {type(value).__qualname__}, which"
        raise TypeError(
            f"{name_of(path)} is {what} torch.load(weights_only=True) would refuse when the job resumes. Use tensors, "
            "numbers, strings, lists and dicts, give it state_dict() and load_state_dict(), or allow its class with "
            "torch.serialization.add_safe_globals."
        ) from error
