"""Reading each step's loss without waiting for a GPU, and noticing when it has turned NaN for good."""

import ctypes
import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from torchward.findings.interruptions import is_interruption
from torchward.guard.progress import internals
from torchward.guard.progress.internals import dispatch_modes
from torchward.guard.safety import report_unprotected
from torchward.resume import steps

STEPS_FOR_GOOD = 25
STEPS_FOR_GOOD_WITH_SCALER = 100  # A GradScaler skips the steps that overflow, and the job may come through them.

_SLOTS, _LONGEST_QUEUE = 4096, 100_000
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
    """The steps and losses of one process. A step only queues its loss, and no tensor of the job is kept.

    Attributes:
        last_step: Its number and its monotonic time.
        latest: The last loss that has been collected, or None if it is not finite.
    """

    def __init__(self, on_first_step: Callable[[], None]) -> None:
        self._on_first_step = on_first_step
        self._inherited: list[_DeviceCopies | None] = []
        self._copies: _DeviceCopies | None = None
        self.reset()

    def reset(self) -> None:
        """Start again, in a forked child. Freeing the parent's pinned memory would call CUDA, which it cannot do."""
        self._inherited.append(self._copies)
        self.last_step: tuple[int, float] | None = None
        self.latest: float | None = None
        self._first_bad, self._bad_steps, self._needed, self._copies = 0, 0, STEPS_FOR_GOOD, None
        self._queue: deque[tuple[int, float]] = deque(maxlen=_LONGEST_QUEUE)
        self._is_reading = True

    @property
    def non_finite_since(self) -> int | None:
        return self._first_bad if self._bad_steps >= self._needed else None

    def on_step(self, outputs: Sequence[Any]) -> None:
        try:
            loss = outputs[0] if self._is_reading else None
            if type(loss) is Tensor and not dispatch_modes() and loss.numel() == 1:
                if loss.is_cpu and not _scalers:
                    self._queue.append((steps.count, loss.item()))
                else:
                    self._read(loss)
        except Exception as error:
            if is_interruption(error):
                raise
            self._is_reading, self.latest = False, None
            report_unprotected("the watch on the loss", error)
        previous, self.last_step = self.last_step, (steps.count, monotonic())
        if previous is None:
            self._on_first_step()

    def collect(self) -> None:
        """Take the losses that have arrived. This makes no CUDA call, so another thread may do it."""
        arrived = [self._queue.popleft() for _ in range(len(self._queue))]
        arrived += iter(self._copies.take, None) if self._copies else ()
        for step, value in sorted(arrived, key=lambda each: each[0]):
            if math.isfinite(value.real):
                self.latest, self._bad_steps = value.real, 0
            else:
                self._first_bad = self._first_bad if self._bad_steps else step
                self.latest, self._bad_steps = None, self._bad_steps + 1

    def _read(self, loss: Any) -> None:
        scale = self._scale_in(loss) if _scalers else None
        if loss.is_cpu:
            self._queue.append((steps.count, loss.item() / (1 if scale is None else scale.item() or math.nan)))
        elif loss.is_cuda and loss.is_floating_point() and not torch.cuda.is_current_stream_capturing():
            self._copies = self._copies or _DeviceCopies()
            self._copies.start(steps.count, loss.detach() if scale is None else loss.detach() / scale)

    def _scale_in(self, loss: Any) -> Any:
        """Return the factor of the scaler that made `loss`. With several scalers, that is taken to be the first."""
        if type(loss.grad_fn).__name__ == "MulBackward0":
            for scaler in _scalers:
                if (scale := internals.scale_of(scaler())) is not None and scale.device == loss.device:
                    self._needed = STEPS_FOR_GOOD_WITH_SCALER
                    return scale
        return None


class _DeviceCopies:
    """A ring of pinned memory. The GPU fills a slot when it reaches that step, and the host only looks at the slot."""

    def __init__(self) -> None:
        self._memory = torch.empty(_SLOTS, dtype=torch.float32, device="cpu", pin_memory=True)
        self._values = (ctypes.c_float * _SLOTS).from_address(self._memory.data_ptr())
        self._pending: deque[tuple[int, int]] = deque()
        self._next = 0

    def start(self, step: int, loss: Any) -> None:
        if len(self._pending) < _SLOTS:
            slot, self._next = self._next, (self._next + 1) % _SLOTS
            self._values[slot] = _NOT_ARRIVED
            self._memory[slot].copy_(loss.float().reshape(()), non_blocking=True)
            self._pending.append((step, slot))

    def take(self) -> tuple[int, float] | None:
        if not self._pending or self._values[self._pending[0][1]] == _NOT_ARRIVED:
            return None
        step, slot = self._pending[0]
        value = self._values[slot]
        self._pending.popleft()  # Only now may the slot be used again.
        return step, value
