"""State that belongs to the process or to a thread: switches, environment variables and caches."""

import functools
import gc
import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import torch

from torchward.resume import internals
from torchward.resume.loops import sources
from torchward.resume.state.kind import MISSING, Materials, ObjectKind, Slots


def _attribute(owner: Any, name: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


def _numpy_errors() -> tuple[tuple[str, str], ...]:
    return tuple(sys.modules["numpy"].geterr().items()) if "numpy" in sys.modules else ()


_SWITCHES: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "matmul precision": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "working folder": (os.getcwd, os.chdir),
    "numpy errors": (_numpy_errors, lambda modes: sys.modules["numpy"].seterr(**dict(modes))),
    "next hook id": (internals.next_hook_id, internals.skip_hook_ids),  # Or a new hook would replace a restored one.
    **{name: _attribute(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "allow_tf32")},
}


class EnvironmentKind(ObjectKind):
    """The process's switches, and the environment variables that the user's source names.

    Libraries set other variables, which belong to one process.
    """

    def slots(self, value: Any) -> Slots:
        files = sources.files.values()
        slots: Slots = {name: each for name, each in value.items() if any(name in file.strings for file in files)}
        for name, (read, _) in _SWITCHES.items():
            with suppress(RuntimeError, OSError):  # Since 2.9, torch refuses to tell if a job mixes two APIs for TF32.
                slots[name,] = read()
        return slots

    def fill(self, value: Any, slots: Slots) -> None:
        now = self.slots(value)
        for key, each in slots.items():
            if type(key) is str:
                value[key] = each
            elif now.get(key) != each:
                _SWITCHES[key[0]][1](each)


class ThreadLocalKind(ObjectKind):
    def slots(self, value: Any) -> Slots:
        return dict(vars(value))

    def create(self, materials: Materials) -> Any:
        return MISSING

    def fill(self, value: Any, slots: Slots) -> None:
        vars(value).update(slots)


class ContextVariableKind(ThreadLocalKind):
    def slots(self, value: Any) -> Slots:
        return {} if (current := value.get(MISSING)) is MISSING else {"value": current}

    def fill(self, value: Any, slots: Slots) -> None:
        if slots:
            value.set(slots["value"])


class EventKind(ThreadLocalKind):
    def slots(self, value: Any) -> Slots:
        return {"is_set": value.is_set()}

    def fill(self, value: Any, slots: Slots) -> None:
        (value.set if slots["is_set"] else value.clear)()


class UserLoggerKind(ThreadLocalKind):
    """A user's subclass of a logger or a handler. The attributes that `logging` gives it belong to this process."""

    def slots(self, value: Any) -> Slots:
        bases = [each for each in type(value).__mro__ if not sources.is_users_module(each.__module__)]
        methods = [method for base in (*bases, logging.Manager) for method in vars(base).values()]
        inherited = {name for each in methods if hasattr(each, "__code__") for name in each.__code__.co_names}
        return {name: each for name, each in vars(value).items() if name not in inherited}


def has_result(future: Future[Any]) -> bool:
    return future.done() and not future.cancelled() and future.exception() is None


class FutureKind(ObjectKind):
    """A future that has its result, such as that of a save in the background."""

    is_mutable = False

    def slots(self, value: Any) -> Slots:
        return {"result": value.result()}

    def create(self, materials: Materials) -> Any:
        future: Future[Any] = Future()
        future.set_result(None if (result := materials.slots()["result"]) is MISSING else result)
        return future


class CachedFunctionKind(ThreadLocalKind):
    """A user's function under `functools.lru_cache`. Only a cache without a size limit is a dict that can be filled."""

    def slots(self, value: Any) -> Slots:
        slots = {"function": value.__wrapped__}
        if value.cache_info().maxsize is None:
            cache = next(each for each in gc.get_referents(value) if type(each) is dict and each is not vars(value))
            if not any(type(part) is object for key in cache if type(key) is tuple for part in key):
                slots["cache"] = cache  # A key with keyword arguments has a marker that cannot be saved.
        return slots

    def fill(self, value: Any, slots: Slots) -> None:
        pass

    def hides_state(self, value: Any) -> bool:
        held = gc.get_referents(value)
        held += [each for one in held if type(one) is dict for each in one.values()]
        held += [each for one in held if type(one) in (tuple, list) for each in one]
        has_results = any(type(each) is float or hasattr(each, "shape") for each in held)
        return has_results and "cache" not in self.slots(value)
