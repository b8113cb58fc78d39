"""The states of random number generators as built-in values, which a snapshot's object graph can hold."""

import random
import sys
from typing import Any

import torch

from torchward.checkpoint.state import rng


def capture_globals() -> dict[str, Any]:
    return {name: pack(state) for name, state in rng.capture_globals().items()}


def capture_cpu() -> dict[str, Any]:
    """Return the global generators that can decide the order of data."""
    return {name: pack(rng.capture(each)) for name, each in rng.global_cpu_generators().items()}


def restore(states: dict[str, Any]) -> None:
    rng.restore_globals({name: unpack(state) for name, state in states.items()})


def pack(state: Any) -> Any:
    if isinstance(state, torch.Tensor):
        return bytes(state.tolist()) if "numpy" not in sys.modules else state.numpy().tobytes()
    return [pack(each) for each in state] if isinstance(state, list) else state


def unpack(state: Any) -> Any:
    if isinstance(state, bytes):
        return torch.frombuffer(bytearray(state), dtype=torch.uint8)
    return [unpack(each) for each in state] if isinstance(state, list) else state


def create(kind: Any, device: str | None, state: Any) -> Any:
    """Return a new generator that can take `state`."""
    if issubclass(kind, torch.Generator):
        return torch.Generator(device)
    if issubclass(kind, random.Random):
        return random.Random()
    numpy_random = sys.modules["numpy.random"]
    algorithm = getattr(numpy_random, state["bit_generator"])
    if kind not in (numpy_random.Generator, numpy_random.RandomState):
        raise TypeError(f"{kind.__name__} is not one of numpy's generators")
    if not issubclass(algorithm, numpy_random.BitGenerator):
        raise TypeError(f"{algorithm!r} is not a bit generator")
    return kind(algorithm())
