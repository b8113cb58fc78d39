"""Choosing the device for a restored tensor. Models and optimizers place their own tensors; this places the rest."""

from collections.abc import Sequence

import torch

CPU = torch.device("cpu")


def choose_device(
    saved: torch.device, live: torch.Tensor | None, shape: torch.Size, in_use: Sequence[torch.device], available: int
) -> torch.device:
    """Return the device for a restored tensor. The current GPU plays no part, since many jobs never set it.

    Args:
        saved: The device that the tensor was saved from. Checkpoints of torchward 0.1 give no index.
        live: The tensor that the job has in the same place now, if any.
        shape: The shape of the saved tensor. A live tensor of another shape may be only a placeholder.
        in_use: The devices of the job's models. A rank may have another GPU than it had when it saved.
        available: How many devices of `saved`'s type this machine has.
    """
    if live is not None and not live.is_meta and (live.shape == shape or live.device.type == saved.type):
        return live.device
    if saved.type == "cpu" or not available:
        return CPU
    if same_type := [device for device in in_use if device.type == saved.type]:
        return saved if saved in same_type else same_type[0]
    return saved if (saved.index or 0) < available else torch.device(saved.type)


def device_count(device_type: str) -> int:
    """Return how many devices of a type, such as "cuda" or "mps", this process can use."""
    backend = getattr(torch, device_type, None)
    if backend is None or not getattr(backend, "is_available", bool)():
        return 0
    return int(backend.device_count())
