"""The states of random number generators, as values that load under `weights_only`."""

import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from torchward.findings.debug import debug

_MULTI_DEVICE_BACKENDS = ("cuda", "xpu")


def capture_globals() -> dict[str, Any]:
    """Return the states of the global generators, without importing numpy or initializing a GPU."""
    states = capture_all(global_cpu_generators())
    for name in _MULTI_DEVICE_BACKENDS:
        if (backend := getattr(torch, name, None)) and backend.is_initialized():
            states[name] = backend.get_rng_state_all()
            states[f"{name}_device"] = backend.current_device()
    # MPS has no `is_initialized`, and a forked DataLoader worker must not touch it.
    if torch.utils.data.get_worker_info() is None and torch.backends.mps.is_available():
        states["mps"] = torch.mps.get_rng_state()
    return states


def restore_globals(states: Mapping[str, Any]) -> None:
    """Restore what `capture_globals` returned, for the libraries and devices that this machine has."""
    if "numpy" in states:
        try:
            import numpy.random  # noqa: F401
        except ImportError:
            debug("numpy's generator is not restored, because numpy is not installed")
    restore_all(global_cpu_generators(), states)
    for name in _MULTI_DEVICE_BACKENDS:
        if name in states and (backend := getattr(torch, name, None)) and backend.is_available():
            backend.init()  # Otherwise torch queues the calls below, and replays `manual_seed` after them.
            backend.set_rng_state_all(states[name][: backend.device_count()])
            backend.set_rng_state(states[name][states[f"{name}_device"]])  # A rank may be on another GPU now.
    if "mps" in states and torch.backends.mps.is_available():
        torch.mps.set_rng_state(states["mps"])


def global_cpu_generators() -> dict[str, Any]:
    numpy_random = sys.modules.get("numpy.random")
    return {"python": random, "torch": torch.default_generator} | ({"numpy": numpy_random} if numpy_random else {})


def generators_of(owner: object, prefix: str) -> dict[str, Any]:
    """Return the generators among an object's attributes, as `{"prefix.attribute": generator}`."""
    return {f"{prefix}.{name}": value for name, value in getattr(owner, "__dict__", {}).items() if is_generator(value)}


def is_generator(value: object) -> bool:
    numpy_random = sys.modules.get("numpy.random")
    numpy_types = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    has_state = not isinstance(value, random.SystemRandom)
    return has_state and isinstance(value, (torch.Generator, random.Random, *numpy_types))


def capture(generator: Any) -> Any:
    """Return the state of a generator, or of the module `random` or `numpy.random`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return _without_arrays(
        generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.bit_generator.state
    )


def restore(generator: Any, state: Any) -> None:
    if hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "set_state"):
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def capture_all(generators: Mapping[str, Any]) -> dict[str, Any]:
    return {name: capture(generator) for name, generator in generators.items()}


def restore_all(generators: Mapping[str, Any], states: Mapping[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        restore(generators[name], states[name])


def has_advanced(generator: Any, state: Any) -> bool:
    now = capture(generator)
    return not (torch.equal(now, state) if isinstance(now, torch.Tensor) else now == state)


@contextmanager
def preserved(generators: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Undo the block's draws from `generators`, except for those whose names it removes from the yielded dict."""
    states = capture_all(generators)
    try:
        yield states
    finally:
        restore_all(generators, states)


def _without_arrays(state: Any) -> Any:
    """Turn numpy's arrays into lists, which it also accepts. `weights_only` loads integers of up to 255 bytes."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
