"""Every use of a private torch name by this package. Tested on torch 2.9 and 2.13."""

from typing import Any

import torch


def dcp_place(shard: str, offset: int, length: int) -> object:
    """Where an item is, as the index of a `torch.distributed.checkpoint` folder has it."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo

    return _StorageInfo(shard, offset, length)


def dcp_version() -> str | None:
    from torch.distributed.checkpoint import filesystem

    return getattr(filesystem, "CURRENT_DCP_VERSION", None)


def collective_timeouts() -> list[Any]:
    """How long each backend of the default process group waits, as far as this torch tells."""
    world: Any = torch.distributed.group.WORLD
    try:
        return [world._get_backend(device).options._timeout for device in world._device_types]
    except (AttributeError, RuntimeError):
        return []
