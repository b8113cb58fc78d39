"""The private torch names by which the job's progress is read. Tested on torch 2.13."""

from typing import Any

import torch


def is_ordinary(tensor: Any) -> bool:
    """Whether `tensor` holds real values, and no tracer or dispatch mode would see them being read."""
    return type(tensor) is torch.Tensor and not torch._C._len_torch_dispatch_stack()


def scaler_class() -> Any:
    """Return the class from which every GradScaler derives. It moved in torch 2.3."""
    return getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def scale_of(scaler: Any) -> Any:
    """Return a GradScaler's factor as a tensor, or None before its first use. `get_scale` would synchronise."""
    return getattr(scaler, "_scale", None)
