"""Estimating the size of a checkpoint before it is written."""

from collections.abc import Iterable
from typing import Any

import torch


def tensor_bytes(models: Iterable[Any], optimizers: Iterable[Any] = ()) -> int:
    """Return the bytes of the trainable parameters and of the optimizers' state. Frozen ones may not be saved."""
    tensors = [tensor for model in models for tensor in model.parameters() if tensor.requires_grad]
    for optimizer in optimizers:
        states = getattr(optimizer, "state", {}).values()
        tensors += [value for state in states if isinstance(state, dict) for value in state.values()]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors if torch.is_tensor(tensor))
