"""Verify, find and repair checkpoints without torch. No code from a pickle is ever run.

The stages, from the bottom up:

- `zip/` and `pickle/` parse the two containers that torch uses.
- `files/` gives the verdict on one file, and `folders/` on one checkpoint folder.
- `discovery/` finds the checkpoints under a folder, and chooses the one to resume from.
- `repair/` writes a loadable copy of a damaged file.

Checking a gigabyte takes about as long as starting Python, so whatever a healthy zip does not need is imported late.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchward.formats.checking import check, verify
    from torchward.formats.discovery.names import may_be_checkpoint
    from torchward.formats.discovery.search import Search, latest, newest_first, search
    from torchward.formats.files.verify import verify_file
    from torchward.formats.result import CheckResult

__all__ = [
    "CheckResult",
    "Search",
    "check",
    "latest",
    "may_be_checkpoint",
    "newest_first",
    "search",
    "verify",
    "verify_file",
]

_MODULES = {
    "CheckResult": "result",
    "check": "checking",
    "verify": "checking",
    "verify_file": "files.verify",
    "may_be_checkpoint": "discovery.names",
}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'discovery.search')}"), name)
