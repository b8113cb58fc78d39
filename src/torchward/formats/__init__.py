"""Checkpoints without torch: identify, verify, order, salvage. No code from a pickle is ever run.

Checking a gigabyte takes about as long as starting Python. So this package imports late what a healthy zip does not
need: folders, other formats, and the wording of damage.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchward.formats.checking import check, verify
    from torchward.formats.discovery.search import Search, latest, newest_first, search
    from torchward.formats.files import verify_file
    from torchward.formats.result import CheckResult

__all__ = ["CheckResult", "Search", "check", "latest", "newest_first", "search", "verify", "verify_file"]

_HOMES = {"CheckResult": "result", "check": "checking", "verify": "checking", "verify_file": "files"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES.get(name, 'discovery.search')}"), name)
