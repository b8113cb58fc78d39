"""Saving the random number generators of a loader's workers, from which data augmentation draws.

torchdata sends the state of each worker's copy of the dataset along with each batch. The generators are added to that.
Streams are left out: a stream is read again from the start of its epoch, so it needs the epoch's own seed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchward.checkpoint import internals, layout
from torchward.checkpoint.state import rng


def save_generators(loader: Any) -> None:
    """Have the workers that start from now on save and restore their generators."""
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    if not is_stream and not isinstance(loader.worker_init_fn, _WorkerInit):
        loader.worker_init_fn = _WorkerInit(loader.worker_init_fn)


@dataclass(frozen=True)
class _WorkerInit:
    """A `worker_init_fn` that can be pickled for spawned workers."""

    original: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        if self.original is not None:
            self.original(worker_id)
        internals.wrap(internals.SERIALIZE_IN_WORKER, _add_generators)
        internals.wrap(internals.DESERIALIZE_IN_WORKER, _restore_generators)


def _add_generators(serialize: Callable[[Any], Any], dataset: Any) -> Any:
    own = serialize(dataset)
    if not isinstance(own, dict | None):
        return own
    states = rng.capture_globals() | rng.capture_all(rng.generators_of(dataset, "dataset"))
    # A tensor would travel through shared memory, so torch's states go as text.
    as_text = {name: bytes(state.tolist()).hex() for name, state in states.items() if isinstance(state, torch.Tensor)}
    return {**(own or {}), layout.HEADER: states | as_text}


def _restore_generators(deserialize: Callable[[Any, Any], Any], dataset: Any, saved: Any) -> Any:
    if isinstance(saved, dict) and layout.HEADER in saved:
        own = dict(saved)
        states = own.pop(layout.HEADER)
    elif hasattr(dataset, "load_state_dict"):
        return deserialize(dataset, saved)
    else:
        own, states = {}, saved  # torchward 0.1 saved them only for a dataset with no state of its own.
    dataset = deserialize(dataset, own) if own else dataset
    states = {
        name: torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8) if isinstance(state, str) else state
        for name, state in states.items()
    }
    rng.restore_globals(states)
    rng.restore_all(rng.generators_of(dataset, "dataset"), states)
    return dataset
