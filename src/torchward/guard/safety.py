"""Keeping the guard's own bugs from stopping the job, without swallowing the job's exceptions."""

import inspect
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import EllipsisType

from torchward.findings.debug import debug
from torchward.findings.interruptions import is_interruption
from torchward.record.messages import notice


class Unsupported(Exception):
    """A library is not built the way that the guard knows."""


@contextmanager
def contained(protects: str) -> Iterator[None]:
    """If the block fails, say once what is left unprotected, and go on after it."""
    try:
        yield
    except Exception as error:
        if is_interruption(error):
            raise
        report_unprotected(protects, error)


def report_unprotected(protects: str, error: Exception) -> None:
    """Say once that a protection is off because of `error`."""
    if not sys.is_finalizing():  # Nothing can be imported by then, which is expected.
        with suppress(Exception):
            debug("no protection for %s:\n%s", protects, "".join(traceback.format_exception(error)))
            reason = error if isinstance(error, Unsupported) else f"the guard failed with {error!r}"
            notice(f"Going on without protection for {protects}: {reason}.", protects)


def require_parameters(function: object, *names: str | EllipsisType) -> None:
    """Raise `Unsupported` unless the parameters of `function` begin with `names`, where `...` is any one."""
    found = list(inspect.signature(function).parameters) if callable(function) else []
    if len(found) < len(names) or any(name not in (..., own) for name, own in zip(names, found, strict=False)):
        raise Unsupported("this version is not one that torchward knows")
