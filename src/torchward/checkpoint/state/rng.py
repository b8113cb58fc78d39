"""Random number generators, as values that load under `weights_only`."""

import random
import sys
from typing import Any

import torch


def capture_globals() -> dict[str, Any]:
    """Neither numpy nor a GPU is woken for this: a job that has not touched one has no state there."""
    states: dict[str, Any] = {"python": random.getstate(), "torch": torch.get_rng_state()}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = _without_arrays(numpy_random.get_state(legacy=False))
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state_all()
        states["cuda_device"] = torch.cuda.current_device()
    return states


def restore_globals(states: dict[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if "numpy" in states:
        try:
            import numpy.random
        except ImportError:
            pass
        else:
            numpy.random.set_state(states["numpy"])
    if "cuda" in states and torch.cuda.is_available():
        # Until CUDA is up, torch queues these calls and then replays `manual_seed` after them.
        torch.cuda.init()
        torch.cuda.set_rng_state_all(states["cuda"][: torch.cuda.device_count()])
        torch.cuda.set_rng_state(states["cuda"][states["cuda_device"]])  # A rank may be on another GPU now.


def is_generator(value: object) -> bool:
    numpy_random = sys.modules.get("numpy.random")
    kinds = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    return isinstance(value, (torch.Generator, random.Random, *kinds))


def capture_generator(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "bit_generator"):
        return _without_arrays(generator.bit_generator.state)
    return _without_arrays(generator.get_state(legacy=False))


def restore_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _without_arrays(state: Any) -> Any:
    """numpy takes lists back in their place. The pickle of `weights_only` takes integers up to 255 bytes."""
    if isinstance(state, dict):
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state
