"""The catalogue: one file per cause, named for it, in the folder of its group."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from torchward.causes.cause import Cause
from torchward.causes.situation import Platform, Situation
from torchward.findings import Confidence, Evidence, Finding, Fix, Severity

__all__ = ["GROUPS", "Cause", "Platform", "Situation", "catalogue", "finding", "get", "group"]

GROUPS = {
    "storage": "Storage",
    "checkpoint": "Checkpoints",
    "loading": "Data loading",
    "memory": "Memory",
    "distributed": "Distributed",
    "live": "Seen only live",
}


@cache
def get(cause: str) -> Cause:
    """The cause with this id, imported alone. Raises KeyError if there is none."""
    name = cause.replace("-", "_")
    if name.isidentifier() and "_" not in cause:
        for folder in GROUPS:
            if find_spec(module := f"{__name__}.{folder}.{name}"):
                found: Cause = import_module(module).CAUSE
                return found
    raise KeyError(cause)


def group(folder: str) -> list[Cause]:
    """The causes of one of `GROUPS`, by id."""
    from pkgutil import iter_modules

    package = import_module(f"{__name__}.{folder}")
    return [import_module(f"{package.__name__}.{module.name}").CAUSE for module in iter_modules(package.__path__)]


@cache
def catalogue() -> dict[str, Cause]:
    return {cause.id: cause for folder in GROUPS for cause in group(folder)}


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
    """A finding for `cause`. The caller's own `fixes` come first, then the catalogue's for the `situation`."""
    advice = list(fixes)
    if catalogue_fixes:
        commands = {fix.command for fix in advice if fix.command}
        with suppress(OSError):  # A process that is out of descriptors cannot import the cause's file.
            advice += [fix for fix in get(cause).fixes(situation or Situation()) if fix.command not in commands]
    return Finding(cause, confidence, severity, summary, tuple(evidence), tuple(advice), tuple(details))
