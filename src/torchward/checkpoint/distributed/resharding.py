"""Sharding saved tensors the way that the resuming job shards its own.

Throughout, `sharded` has the job's live `DTensor`s by path, as `JobState.sharded_tensors` returns them.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from torchward.checkpoint import internals
from torchward.checkpoint.state import values
from torchward.checkpoint.state.values import KeyPath

ShardedTensors = Mapping[KeyPath, Any]


def empty_tensor(path: KeyPath, shape: torch.Size, dtype: torch.dtype, sharded: ShardedTensors) -> Any:
    """Return a tensor to read a saved one into."""
    like = _live_counterpart(path, shape, sharded)
    if like is not None and like.shape == shape:
        return torch.empty_like(like, dtype=dtype, requires_grad=False)
    return _shard(path, torch.empty(shape, dtype=dtype, device="cpu"), sharded)


def shard_all(data: dict[str, Any], sharded: ShardedTensors) -> Any:
    """Return this rank's part of data that every rank has loaded whole."""
    return values.transform(data, lambda path, value: _shard(path, value, sharded)) if sharded else data


def unshard_all(data: dict[str, Any]) -> Any:
    """Return `data` with ordinary tensors, for a job of one rank that still wraps its model in FSDP."""
    return values.transform(data, lambda path, value: value.full_tensor() if values.is_sharded(value) else value)


def _shard(path: KeyPath, whole: Any, sharded: ShardedTensors) -> Any:
    if not isinstance(whole, torch.Tensor) or (like := _live_counterpart(path, whole.shape, sharded)) is None:
        return whole
    module = internals.dtensor_module()
    distribute_tensor = module.distribute_tensor
    placements = like.placements if like.shape == whole.shape else [module.Replicate()] * like.device_mesh.ndim
    # torch 2.6 and older lack this argument, and scatter rank 0's copy instead.
    options: Any = {"src_data_rank": None} if "src_data_rank" in inspect.signature(distribute_tensor).parameters else {}
    return distribute_tensor(whole.detach(), like.device_mesh, placements, **options)


def _live_counterpart(path: KeyPath, shape: torch.Size, sharded: ShardedTensors) -> Any:
    """An optimizer's state for a parameter is sharded like the parameter, apart from scalars such as the step count."""
    if path in sharded:
        return sharded[path]
    return next((sharded[path[:end]] for end in range(len(path)) if path[:end] in sharded and shape), None)
