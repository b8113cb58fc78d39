"""Bringing new workers to their place in an iterable dataset, by reading it again and comparing the batches."""

import ctypes
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from torchward.guard.loaders.workers import internals

# A digest is taken of every batch, in the training process, so it reads a bounded part of each.
_SAMPLED_BYTES = 512
_SAMPLED_ITEMS = 12
_DEEPEST = 5


class Replay:
    """How many batches each worker has given in this epoch, and one digest of them all."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.digests: dict[int, int] = {}
        self.is_comparable = True

    def note(self, worker: int, batch: Any) -> None:
        if self.is_comparable and not internals.is_end_of_stream(batch):
            self.counts[worker] += 1
            try:
                self.digests[worker] = _digest(batch, self.digests.get(worker, 0), _DEEPEST)
            except Exception:
                self.is_comparable = False

    def repeats(self, workers: list[int], ask: Callable[[int], None], receive: Callable[[], tuple[int, Any]]) -> bool:
        """Read as many batches from each of `workers` as it has given, and return whether they are the same."""
        again = Replay()
        busy = {worker for worker in workers if self.counts[worker]}
        if not (busy and self.is_comparable):
            return False  # Nothing would show that the source gives its items a second time.
        for worker in busy:
            ask(worker)
        while busy:
            worker, batch = receive()
            again.note(worker, batch)
            if internals.is_end_of_stream(batch) or not again.is_comparable:
                return False
            if again.counts[worker] < self.counts[worker]:
                ask(worker)
            elif again.digests[worker] == self.digests[worker]:
                busy.remove(worker)
            else:
                return False
        return True


def _digest(value: Any, digest: int, depth: int) -> int:
    """Add `value` to `digest`. Raises `TypeError` for a value whose contents cannot be read."""
    torch = sys.modules["torch"]
    if type(value) is torch.Tensor and value.is_cpu and value.is_contiguous():
        return _add_bytes(value.data_ptr(), value.numel() * value.element_size(), digest)
    if isinstance(value, torch.Tensor):
        return _digest(value.detach().as_subclass(torch.Tensor).cpu().contiguous(), digest, depth)
    if type(value).__module__ == "numpy" and not value.dtype.hasobject:
        array = sys.modules["numpy"].ascontiguousarray(value)
        return _add_bytes(array.ctypes.data, array.nbytes, digest)
    if isinstance(value, str | bytes):
        return zlib.crc32(ascii((len(value), value[:_SAMPLED_BYTES], value[-_SAMPLED_BYTES:])).encode(), digest)
    if isinstance(value, int | float | None):
        return zlib.crc32(repr(value).encode(), digest)
    items = list(value.values()) if isinstance(value, Mapping) else value
    if not isinstance(items, list | tuple):
        items = list(vars(value).values())
    if not depth:
        raise TypeError
    for item in items[:: len(items) // _SAMPLED_ITEMS + 1]:
        digest = _digest(item, digest, depth - 1)
    return zlib.crc32(b"%d" % len(items), digest)


def _add_bytes(address: int, size: int, digest: int) -> int:
    length = min(size, _SAMPLED_BYTES)
    for offset in sorted({(size - length) * part // 7 for part in range(8)}) if size else ():
        digest = zlib.crc32(ctypes.string_at(address + offset, length), digest)
    return zlib.crc32(b"%d" % size, digest)
