"""Explain, prevent, survive and recover from the machine failures that kill PyTorch jobs.

The names in `__all__` are the public API. Each loads on first use, so importing torchward imports no torch.
"""

from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchward.checkpoint.checkpoints import Checkpoints
    from torchward.diagnosis import explain
    from torchward.findings import DamagedCheckpoint, Evidence, Finding, Fix, SaveError
    from torchward.formats import CheckResult, check, latest
    from torchward.guard import protect
    from torchward.serialization.background import prepare_async, save_async
    from torchward.serialization.loading import load
    from torchward.serialization.saving import save

__all__ = [
    "CheckResult",
    "Checkpoints",
    "DamagedCheckpoint",
    "Evidence",
    "Finding",
    "Fix",
    "SaveError",
    "check",
    "explain",
    "latest",
    "load",
    "prepare_async",
    "protect",
    "save",
    "save_async",
]

_HOMES = {
    "CheckResult": "formats",
    "Checkpoints": "checkpoint.checkpoints",
    "DamagedCheckpoint": "findings",
    "Evidence": "findings",
    "Finding": "findings",
    "Fix": "findings",
    "SaveError": "findings",
    "check": "formats",
    "explain": "diagnosis",
    "latest": "formats",
    "load": "serialization.loading",
    "load_ipython_extension": "integrations.ipython",
    "prepare_async": "serialization.background",
    "protect": "guard",
    "save": "serialization.saving",
    "save_async": "serialization.background",
    "unload_ipython_extension": "integrations.ipython",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'torchward' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"torchward.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
