"""Sharding saved tensors the way that the job which resumes has its own sharded."""

from typing import Any

import torch

from torchward.checkpoint.state import values
from torchward.checkpoint.state.values import Path


def empty(path: Path, shape: torch.Size, dtype: torch.dtype, templates: dict[Path, Any]) -> Any:
    """A tensor to read a saved one into."""
    like = _template(path, shape, templates)
    if like is not None and like.shape == shape:
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    return placed(path, torch.empty(shape, dtype=dtype, device="cpu"), templates)


def placed(path: Path, whole: Any, templates: dict[Path, Any]) -> Any:
    """This rank's part of a value that every rank has whole."""
    if not isinstance(whole, torch.Tensor) or (like := _template(path, whole.shape, templates)) is None:
        return whole
    from torch.distributed.tensor import Replicate, distribute_tensor

    placements = like.placements if like.shape == whole.shape else [Replicate()] * like.device_mesh.ndim
    return distribute_tensor(whole.detach(), like.device_mesh, placements, src_data_rank=None)


def gathered(data: dict[str, Any]) -> Any:
    """`data` with ordinary tensors, for a job of one rank that still wraps its model in FSDP."""
    return values.transform(data, lambda path, value: value.full_tensor() if values.is_sharded(value) else value)


def _template(path: Path, shape: torch.Size, templates: dict[Path, Any]) -> Any:
    """An optimizer's state for a parameter, but for scalars such as its step count, goes where the parameter is."""
    if path in templates:
        return templates[path]
    return next((templates[path[:end]] for end in range(len(path)) if path[:end] in templates and shape), None)
