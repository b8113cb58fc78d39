"""Restoring tensors and containers in place, so that the script's own variables see the restored values.

Filling an object is wrong when the script only started from it and still needs it. After `state["hidden"] = h0`, and
then `state["hidden"] = new` in each step, filling would overwrite `h0`. So each save records such paths, and a restore
replaces the values there instead.
"""

import argparse
import dataclasses
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch

from torchward.checkpoint.state import devices, models, values
from torchward.checkpoint.state.values import KeyPath
from torchward.findings.debug import debug


class InitialValues:
    """Remembers which tensors and containers `state` held at the start, without keeping any tensor alive."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._values = {
            path: (_identity(value), _make_usage_test(value))
            for path, value in values.walk(state)
            if _is_mutable(value)
        }

    def still_used_elsewhere(self, state: Mapping[str, Any]) -> list[KeyPath]:
        """Return the paths at which `state` has a new object, while the script still refers to the initial one."""
        return [
            path
            for path, (identity, is_used) in self._values.items()
            if _identity(values.find(state, path)) != identity and is_used()
        ]

    def is_initial(self, path: KeyPath, value: object) -> bool:
        return path in self._values and self._values[path][0] == _identity(value)


class ValueRestorer:
    """Restores the plain values of one checkpoint.

    Args:
        saved_devices: The device of each tensor that was not on the CPU, by path.
        modules: The job's models. Their devices guide the choice of device, and their tensors are not overwritten.
        may_fill: Decides whether the live object at a path may be changed in place.
    """

    def __init__(
        self,
        saved_devices: Mapping[KeyPath, str],
        modules: Collection[torch.nn.Module],
        may_fill: Callable[[KeyPath, object], bool],
    ) -> None:
        tensors = [tensor for module in modules for tensor in (*module.parameters(), *module.buffers())]
        self._saved_devices = saved_devices
        self._devices_in_use = list(dict.fromkeys(tensor.device for tensor in tensors))
        self._may_fill = may_fill
        # Two paths may start with one object, as with `model.state_dict()` for the best weights so far.
        # Such an object is filled only once, unless the two paths were saved as one tensor too.
        self._filled_from: dict[int, int | None] = {_identity(tensor): None for tensor in tensors}

    def restore(self, live: Any, saved: Any, path: KeyPath, *, in_place: bool = True) -> Any:
        """Return `live` filled with `saved` where that is possible, and otherwise `saved` on the right devices."""
        if in_place and _is_mutable(live):
            is_free = self._filled_from.get(_identity(live), _identity(saved)) == _identity(saved)
            in_place = models.is_trainable(live) or (is_free and self._may_fill(path, live))
        if values.is_container(saved) and not values.is_scalar_sequence(saved):
            children = dict(values.items(live)) if values.is_container(live) else {}
            saved = values.rebuild(
                saved, lambda key, item: self.restore(children.get(key), item, (*path, key), in_place=in_place)
            )
        if in_place and self._fill(live, saved, path):
            self._filled_from[_identity(live)] = _identity(saved) if values.is_dense(saved) else None
            return live
        if not isinstance(saved, torch.Tensor) or values.is_sharded(saved) or saved.is_meta:
            return saved
        device, live = torch.device(self._saved_devices.get(path, "cpu")), live if torch.is_tensor(live) else None
        available = devices.device_count(device.type)
        return saved.to(devices.choose_device(device, live, saved.shape, self._devices_in_use, available))

    def _fill(self, live: Any, saved: Any, path: KeyPath) -> bool:
        if values.is_dense(live) and values.is_dense(saved):
            return _fill_tensor(live, saved)
        if type(live) is not type(saved):
            return False
        if values.is_array(live):
            if not (live.flags.writeable and (live.shape, live.dtype) == (saved.shape, saved.dtype)):
                return False
            live[...] = saved
        elif isinstance(live, dict | set):
            live.clear()
            if isinstance(live, set):
                live.update(saved)
            else:
                for key, item in saved.items():  # `Counter.update` would add instead.
                    live[key] = item
        elif type(live) is list or (type(live) is deque and live.maxlen == saved.maxlen):
            live.clear()
            live.extend(saved)
        elif _is_record(live):
            restored = {name: self.restore(vars(live).get(name), item, path) for name, item in vars(saved).items()}
            vars(live).update(restored)
        else:
            return False
        return True


def _fill_tensor(live: torch.Tensor, saved: torch.Tensor) -> bool:
    fits = models.is_trainable(live) or (live.dtype == saved.dtype and not live.requires_grad)
    if not fits or live.shape != saved.shape:
        return False
    try:
        # A constant may be in read-only memory, such as a memory-mapped file.
        if not (live.device == saved.device and not values.is_sharded(live) and torch.equal(live, saved)):
            live.detach().copy_(saved.detach())
    except RuntimeError as error:  # For example an expanded tensor, or one made in inference mode.
        debug("a tensor is replaced, because it cannot be filled: %s", error)
        return False
    return True


def _is_record(value: Any) -> bool:
    """Return whether `value` is only a set of attributes that may be changed."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return hasattr(value, "__dict__") and not value.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return isinstance(value, argparse.Namespace | types.SimpleNamespace)


def _is_mutable(value: object) -> bool:
    is_collection = isinstance(value, dict | list | deque | set)
    return is_collection or values.is_dense(value) or values.is_array(value) or _is_record(value)


def _identity(value: Any) -> int:
    """Return the address of a tensor's data, which its aliases share, or else the object's id."""
    return (values.is_dense(value) and values.local_part(value).data_ptr()) or id(value)


def _make_usage_test(value: Any) -> Callable[[], bool]:
    """Return a function that tells whether anything still refers to `value`, or to the memory of its tensors."""
    if memory := [weakref.ref(owner) for owner in _memory_owners(item for _, item in values.walk([value]))]:
        return lambda: all(owner() is not None for owner in memory)
    box = [value]  # Lists and dicts take no weak references.
    return lambda: sys.getrefcount(box[0]) > 2


def _memory_owners(found: Iterable[Any]) -> Iterable[object]:
    for value in found:
        if values.is_dense(value):
            yield values.local_part(value).untyped_storage()
        elif values.is_array(value):
            yield value.base if values.is_array(value.base) else value
