"""Saving the global generators of a loader's workers, from which augmentation draws.

torchdata saves, with each batch, the state of each worker's copy of the dataset. A copy that has none is given one.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from torchward.checkpoint.state import rng


def carry(loader: Any) -> None:
    """Holds for the workers that start from now on. A stream with a state would no longer be read up to its place."""
    is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
    if not is_stream and not isinstance(loader.worker_init_fn, _StartWorker):
        loader.worker_init_fn = _StartWorker(loader.worker_init_fn)


@dataclass(frozen=True)
class _StartWorker:
    own: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        if self.own is not None:
            self.own(worker)
        info = torch.utils.data.get_worker_info()
        if info is not None and not any(hasattr(info.dataset, name) for name in ("state_dict", "load_state_dict")):
            with suppress(TypeError):  # A list takes no attributes.
                vars(info.dataset).update(state_dict=_capture, load_state_dict=_restore)


def _capture() -> dict[str, Any]:
    states = rng.capture_globals()
    return states | {"torch": bytes(states["torch"].tolist()).hex()}  # A tensor would travel through shared memory.


def _restore(states: dict[str, Any]) -> None:
    rng.restore_globals(states | {"torch": torch.frombuffer(bytearray.fromhex(states["torch"]), dtype=torch.uint8)})
