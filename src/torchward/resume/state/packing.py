"""Saving a long container, such as a replay buffer, as one pickle. That is many times faster than walking it.

The pickle can name only the functions in `_BUILDERS`. Small arrays and tensors are written into it. Any other object,
and any that the job also holds elsewhere, is left to the walk, and the pickle refers to it by number.
"""

import io
import pickle
import sys
from collections import deque
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from torchward.resume.state import pickling
from torchward.resume.state.kind import MISSING, Materials, SavedObject, Slots
from torchward.resume.state.kinds import objects, tensors

_LARGEST_PACKED_BYTES = 1 << 20
_ITEMS_PER_OTHER_OBJECT = 10


def _array(dtype: str, shape: tuple[int, ...] | None, data: bytes) -> Any:
    """A shape of None stands for a numpy scalar."""
    import numpy

    flat = numpy.frombuffer(data, dtype)  # It refuses a dtype with objects.
    return flat[0] if shape is None else flat.reshape(shape).copy()


def _tensor(dtype: str, shape: tuple[int, ...], data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=vars(torch)[dtype]).view(shape).clone()


def _named_tuple(kind: Any, *items: Any) -> Any:
    return tuple.__new__(kind, items)


def _other(number: int) -> Any:
    raise NotImplementedError("`PackedKind.load` puts its own function in this one's place")


_BUILDERS = {each.__name__: each for each in (_array, _tensor, _named_tuple, _other)}


def pack(container: Any, is_held_elsewhere: Callable[[Any], bool]) -> tuple[bytes, Slots] | None:
    """Return the pickle and the other objects, or None if there are too many of those."""
    others: Slots = {}
    numpy: Any = sys.modules.get("numpy")

    def reduce(value: Any) -> Any:
        kind = type(value)
        if complex in (kind, value if kind is type else None) or (kind is FunctionType and value in _BUILDERS.values()):
            return NotImplemented
        if numpy and isinstance(value, numpy.number | numpy.bool_):
            return _array, (value.dtype.str, None, value.tobytes())
        if not is_held_elsewhere(value):
            if numpy and kind is numpy.ndarray and _is_small_array(value, is_held_elsewhere):
                return _array, (value.dtype.str, value.shape, value.tobytes())
            if kind is torch.Tensor and _is_small_tensor(value) and not is_held_elsewhere(value.untyped_storage()):
                name = str(value.dtype).removeprefix("torch.")
                return _tensor, (name, tuple(value.shape), bytes(tensors.memory_of(value)))
            if hasattr(kind, "_fields") and isinstance(value, tuple) and not getattr(value, "__dict__", None):
                return _named_tuple, (kind, *value)
        if len(others) * _ITEMS_PER_OTHER_OBJECT > len(container):
            raise pickle.PicklingError
        others[len(others)] = value
        return _other, (len(others) - 1,)

    pickler = _ReducingPickler(file := io.BytesIO(), reduce)
    try:
        pickler.dump(list(container.items() if isinstance(container, dict) else container))
    except (pickle.PicklingError, RecursionError):
        return None
    return file.getvalue(), others


class _ReducingPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, reduce: Callable[[Any], Any]) -> None:
        self.reducer_override = reduce  # type: ignore[method-assign]
        super().__init__(file, protocol=5)


def _is_small_array(array: Any, is_held_elsewhere: Callable[[Any], bool]) -> bool:
    is_plain = array.dtype.kind in "biufc" and array.flags.c_contiguous and 0 < array.nbytes <= _LARGEST_PACKED_BYTES
    return is_plain and (array.base is None or not is_held_elsewhere(array.base))


def _is_small_tensor(tensor: torch.Tensor) -> bool:
    is_plain = tensor.is_cpu and tensors.is_plain_tensor(tensor) and tensor.is_contiguous() and not vars(tensor)
    return is_plain and not (tensor.requires_grad and tensor.is_leaf) and 0 < tensor.nbytes <= _LARGEST_PACKED_BYTES


class PackedKind(objects.InstanceKind):
    """The capture makes its payload, from `pack`: the container's `maxlen` and the index of the pickle's tensor."""

    def slots(self, value: Any) -> Slots:
        return {}

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        return bool(self.fingerprint(live) == saved.payload[0])

    def create(self, materials: Materials) -> Any:
        empty: dict[str, Any] = {
            "list": [],
            "dict": {},
            "set": set(),
            "deque": deque(maxlen=materials.saved.payload[0]),
        }
        return empty[materials.saved.type_name[1]]

    def fill(self, value: Any, slots: Slots) -> None:
        pass

    def load(self, value: Any, materials: Materials) -> None:
        data = bytes(tensors.memory_of(materials.tensors[materials.saved.payload[1]]))
        others = [None if each is MISSING else each for each in materials.slots().values()]
        builders = _BUILDERS | {"_other": others.__getitem__}
        objects.set_items(value, type(value), pickling.load_builtins(data, builders))
