"""The private torch names that the guard uses. Tested on torch 2.9 to 2.14.

Each use runs inside `safety.contained`, so on a torch without the name the job loses that one protection and is told.
"""

import sys
from collections.abc import Callable
from typing import Any

from torchward.findings.debug import debug


def register_like_builtin(torch: Any, original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Let TorchScript compile calls to `replacement`. It knows functions such as `torch.save` by their identity."""
    if operator := torch.jit._builtins._find_builtin(original):
        torch.jit._builtins._register_builtin(replacement, operator)


def script_types(torch: Any) -> tuple[Any, ...]:
    """Return the C++ types in whose `save` method `torch.jit.save` and `ScriptModule.save` end."""
    return torch._C.ScriptModule, torch._C.ScriptFunction


def inner_folder_name(torch: Any, path: str) -> str:
    """Write an empty archive to `path`, and return the name that torch gives the folder inside it."""
    writer = torch._C.PyTorchFileWriter(path)
    writer.write_end_of_file()
    return str(writer.archive_name())


def collective_timeout() -> float | None:
    """Return how many seconds the other ranks wait in a collective. None if there are none, or torch does not tell."""
    try:
        group = sys.modules["torch.distributed"].group.WORLD
        timeouts = [group._get_backend(device).options._timeout.total_seconds() for device in group._device_types]
        return float(min(timeouts)) if group.size() > 1 else None
    except (KeyError, AttributeError, RuntimeError, ValueError) as error:
        debug("the process group's timeout is unknown: %r", error)
        return None
