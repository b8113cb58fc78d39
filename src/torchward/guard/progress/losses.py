"""Reading each step's loss without waiting for a GPU, and noticing when it has turned NaN for good."""

import ctypes
import functools
import math
import weakref
from collections import deque
from typing import Any

import torch

from torchward.guard.progress import internals

STEPS_FOR_GOOD = 25
STEPS_FOR_GOOD_WITH_SCALER = 100  # A GradScaler skips the steps that overflow, and the job may come through them.

_SLOTS = 1024
_NOT_ARRIVED = -(2.0**127)

_scalers: "list[weakref.ref[Any]]" = []


def remember_scalers() -> None:
    """Keep track of the job's GradScalers, whose factor is in the loss that `backward` gets."""
    scaler_class = internals.scaler_class()
    original = scaler_class.__init__

    @functools.wraps(original)
    def remembering_init(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _scalers[:] = [*(each for each in _scalers if each() is not None), weakref.ref(self)]

    scaler_class.__init__ = remembering_init


class Losses:
    """The losses of one process. No tensor of the job is kept.

    Attributes:
        latest: The last loss that has been read, or None if it is not finite.
    """

    def __init__(self) -> None:
        self.latest: float | None = None
        self._first_bad, self._bad_steps = 0, 0
        self._needed = STEPS_FOR_GOOD
        self._copies: _DeviceCopies | None = None

    @property
    def non_finite_since(self) -> int | None:
        return self._first_bad if self._bad_steps >= self._needed else None

    def add(self, step: int, loss: Any) -> None:
        if not internals.is_ordinary(loss) or loss.numel() != 1 or not loss.is_floating_point():
            return
        scale = self._scale_in(loss) if _scalers else None
        if loss.is_cpu:
            self._note(step, loss.item() if scale is None else loss.item() / (scale.item() or math.nan))
        elif loss.is_cuda and not torch.cuda.is_current_stream_capturing():
            self._copies = self._copies or _DeviceCopies()
            self.collect()
            self._copies.start(step, loss.detach() if scale is None else loss.detach() / scale)

    def collect(self) -> None:
        """Take the losses that have arrived from a GPU. This makes no CUDA call, so any thread may do it."""
        while self._copies is not None and (arrived := self._copies.take()):
            self._note(*arrived)

    def _scale_in(self, loss: Any) -> Any:
        """Return the factor of the scaler that made `loss`. With several scalers, that is taken to be the first."""
        if type(loss.grad_fn).__name__ == "MulBackward0":
            for scaler in _scalers:
                if (scale := internals.scale_of(scaler())) is not None and scale.device == loss.device:
                    self._needed = STEPS_FOR_GOOD_WITH_SCALER
                    return scale
        return None

    def _note(self, step: int, value: float) -> None:
        if math.isfinite(value):
            self.latest, self._bad_steps = value, 0
        else:
            self._first_bad = self._first_bad if self._bad_steps else step
            self.latest, self._bad_steps = None, self._bad_steps + 1


class _DeviceCopies:
    """A ring of pinned memory. The GPU fills a slot when it reaches that step, and the host only looks at the slot."""

    def __init__(self) -> None:
        self._memory = torch.empty(_SLOTS, dtype=torch.float32, device="cpu", pin_memory=True)
        self._slots = self._memory.unbind()
        self._values = (ctypes.c_float * _SLOTS).from_address(self._memory.data_ptr())
        self._pending: deque[tuple[int, int]] = deque()
        self._next = 0

    def start(self, step: int, loss: Any) -> None:
        if len(self._pending) < _SLOTS:
            slot, self._next = self._next, (self._next + 1) % _SLOTS
            self._values[slot] = _NOT_ARRIVED
            self._slots[slot].copy_(loss.float().reshape(()), non_blocking=True)
            self._pending.append((step, slot))

    def take(self) -> tuple[int, float] | None:
        if not self._pending or self._values[self._pending[0][1]] == _NOT_ARRIVED:
            return None
        step, slot = self._pending.popleft()
        return step, self._values[slot]
