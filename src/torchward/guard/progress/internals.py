"""The private torch names by which the job's progress is read. Tested on torch 2.13."""

import json
import sys
from collections.abc import Callable
from typing import Any

import torch

dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
"""Returns the number of active dispatch modes. They, and tracers, would see a tensor being read."""


def scaler_class() -> Any:
    """Return the class from which every GradScaler derives. It moved in torch 2.3."""
    return getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def scale_of(scaler: Any) -> Any:
    """Return a GradScaler's factor as a tensor, or None before its first use. `get_scale` would synchronise."""
    return getattr(scaler, "_scale", None)


def on_default_group(c10d: Any, action: Callable[[Any], None]) -> None:
    """Call `action` with each new default process group, and with None when that is destroyed."""
    original = c10d._update_default_pg

    def update(group: Any) -> None:
        original(group)
        action(group)

    c10d._update_default_pg = update


def on_rendezvous(c10d: Any, action: Callable[[], None]) -> None:
    """Call `action` before `init_process_group` waits for the other ranks, unless it is given a store."""
    original = c10d.rendezvous

    def rendezvous(*args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    c10d.rendezvous = rendezvous


def process_groups() -> list[tuple[Any, str]]:
    """Return this rank's process groups, each with its name."""
    return list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_names.items())


def ranks_in(group: Any) -> list[int]:
    return list(sys.modules["torch.distributed.distributed_c10d"]._world.pg_group_ranks.get(group, ()))


def collectives_entered(group: Any) -> int:
    """Return a group's count of collectives. It is kept on the host. Raises RuntimeError if the backend has none."""
    return int(group._get_sequence_number_for_group())


def flight_recorder_entries() -> list[dict[str, Any]]:
    """Return the collectives that torch has recorded. NCCL has a recorder of its own, and old versions have none."""
    dumps = [getattr(torch._C._distributed_c10d, f"_dump_{name}_trace_json", None) for name in ("fr", "nccl")]
    return [entry for dump in dumps if dump for entry in json.loads(dump()).get("entries", ())]
