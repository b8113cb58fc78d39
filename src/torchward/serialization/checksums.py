"""Checksums of live tensors, for which training has to wait."""

import functools
import random
from collections.abc import Sequence

import torch

from torchward.formats.zip.crc import crc32, crc32_combine
from torchward.serialization.memory import bytes_of
from torchward.storage.files.thread_pool import ThreadPool, cores

_BYTES_PER_TASK = 16 << 20
_WORDS_PER_KERNEL = 1 << 20  # A GPU needs 24 bytes of scratch memory for each.


def crcs(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the CRC-32 of each contiguous tensor's bytes. Those on the CPU are read on several threads."""
    results = [0] * len(tensors)
    tasks: list[list[tuple[int, torch.Tensor | memoryview]]] = []
    room = 0
    for index, tensor in enumerate(tensors):
        data = _bytes(tensor) if tensor.is_cpu or not tensor.numel() else _as_bytes(tensor)
        for start in range(0, len(data), _BYTES_PER_TASK):
            if room <= 0:
                tasks.append([])
                room = _BYTES_PER_TASK
            tasks[-1].append((index, piece := data[start : start + _BYTES_PER_TASK]))
            room -= len(piece)
    # Another thread would copy from a GPU on another stream, and so not after the work that is queued on this one.
    has_threads = len(tasks) > 1 and all(tensor.is_cpu for tensor in tensors)
    with ThreadPool(cores() if has_threads else 0) as pool:
        for task, future in [(task, pool.submit(_crcs_of_pieces, task)) for task in tasks]:
            for (index, piece), crc in zip(task, future.result(), strict=True):
                results[index] = crc32_combine(results[index], crc, len(piece)) if results[index] else crc
    return results


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return 32 bits for each contiguous tensor, to compare with those of another rank's. None leaves its GPU."""
    on_gpus = {index: tensor for index, tensor in enumerate(tensors) if tensor.is_cuda and tensor.numel()}
    sums = dict(zip(on_gpus, weighted_sums(list(on_gpus.values())), strict=True))
    return crcs([sums.get(index, tensor) for index, tensor in enumerate(tensors)])


def weighted_sums(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Hash contiguous tensors where they are, and return a few numbers on the CPU for each.

    Each 32-bit word is multiplied by a random 64-bit weight, and the products are added modulo 2**64. That is
    multilinear hashing: two different tensors get the same sum with a probability below 2**-32.
    """
    weights: dict[torch.device, torch.Tensor] = {}
    sums = []
    for tensor in tensors:
        if tensor.device not in weights:
            weights[tensor.device] = _weights().to(tensor.device)
        data = _as_bytes(tensor)
        words = data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
        chunks = words.split(_WORDS_PER_KERNEL)
        sums.append(torch.stack([(chunk * weights[tensor.device][: len(chunk)]).sum() for chunk in chunks]))
    return [each.cpu() for each in sums]


@functools.cache
def _weights() -> torch.Tensor:
    return torch.frombuffer(bytearray(random.Random(0).randbytes(8 * _WORDS_PER_KERNEL)), dtype=torch.int64)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """`view` would refuse a conjugate view, and a single element with a stride other than 1."""
    start = tensor.storage_offset() * tensor.element_size()
    empty = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    return empty.set_(tensor.untyped_storage(), start, (tensor.nbytes,), (1,))


def _bytes(tensor: torch.Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(b"")
    storage, start = tensor.untyped_storage(), tensor.storage_offset() * tensor.element_size()
    return bytes_of(storage, storage.nbytes())[start : start + tensor.nbytes]


def _crcs_of_pieces(task: list[tuple[int, torch.Tensor | memoryview]]) -> list[int]:
    found = []
    for _, piece in task:
        on_host = piece if isinstance(piece, memoryview) else piece.cpu()
        found.append(crc32(on_host if isinstance(on_host, memoryview) else _bytes(on_host)))
    return found
