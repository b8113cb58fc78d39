"""The catalogue of causes. Each cause is one module that defines `CAUSE`, in the folder of its group.

To add a cause, add that module. It is found by its name, and `Cause` lists everything that it can declare.
"""

import errno
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from torchward.causes.cause import Cause, Trait
from torchward.causes.situation import Platform, Situation
from torchward.findings import Confidence, Evidence, Finding, Fix, Severity

__all__ = [
    "GROUPS",
    "Cause",
    "Fix",
    "Platform",
    "Situation",
    "Trait",
    "catalogue",
    "finding",
    "follows",
    "for_errno",
    "get",
    "group",
    "has",
]

GROUPS = {
    "storage": "Storage",
    "checkpoint": "Checkpoints",
    "loading": "Data loading",
    "memory": "Memory",
    "distributed": "Distributed",
    "environment": "Environment",
    "services": "Remote services",
    "crashes": "Crashes whose message points elsewhere",
    "live": "Found only by run or doctor",
}


@cache
def get(cause: str) -> Cause:
    """Return the cause with this id, importing only its module. Raises KeyError if there is none."""
    name = cause.replace("-", "_")
    if name.isidentifier() and "_" not in cause:
        for folder in GROUPS:
            if find_spec(module := f"{__name__}.{folder}.{name}"):
                found: Cause = import_module(module).CAUSE
                return found
    raise KeyError(cause)


def group(folder: str) -> list[Cause]:
    """Return the causes in one of `GROUPS`, sorted by id."""
    package = import_module(f"{__name__}.{folder}")
    files = (name for path in package.__path__ for name in sorted(os.listdir(path)))  # pkgutil takes longer to import.
    modules = (name.removesuffix(".py") for name in files if name.endswith(".py") and name[0].isalpha())
    return [import_module(f"{package.__name__}.{module}").CAUSE for module in modules]


@cache
def catalogue() -> dict[str, Cause]:
    """Return every cause, by id."""
    return {cause.id: cause for folder in GROUPS for cause in group(folder)}


def has(cause: str | None, traits: Trait) -> bool:
    """Return whether `cause` has any of `traits`. None has no traits."""
    return cause is not None and bool(get(cause).traits & traits)


@cache
def follows(effect: str | None, cause: str | None) -> bool:
    """Return whether either cause declares that `effect` is a consequence of `cause`."""
    if effect is None or cause is None:
        return False
    declared = (has(cause, other) if isinstance(other, Trait) else other == cause for other in get(effect).follows)
    return any(declared) or effect in get(cause).explains


def for_errno(code: int) -> str | None:
    """Return the id of the cause that explains a save that failed with this errno, or None if no cause does."""
    if code in (errno.EMFILE, errno.ENFILE):
        return "fd-exhausted"  # A process that is out of descriptors cannot import the catalogue.
    return next((cause.id for cause in catalogue().values() if code in cause.errnos), None)


def finding(
    cause: str,
    summary: str,
    *,
    confidence: Confidence = "certain",
    severity: Severity = "error",
    situation: Situation | None = None,
    details: Iterable[str] = (),
    evidence: Iterable[Evidence] = (),
    fixes: Iterable[Fix] = (),
    catalogue_fixes: bool = True,
) -> Finding:
    """Create a finding for `cause`. The given `fixes` come first, then the cause's own fixes for the `situation`."""
    advice = list(fixes)
    if catalogue_fixes:
        commands = {fix.command for fix in advice if fix.command}
        with suppress(OSError):  # A process that is out of descriptors cannot import the cause's file.
            advice += [fix for fix in get(cause).fixes(situation or Situation()) if fix.command not in commands]
    return Finding(cause, confidence, severity, summary, tuple(evidence), tuple(advice), tuple(details))
