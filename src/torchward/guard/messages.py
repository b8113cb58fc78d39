"""Adding the true cause to one of the job's own exceptions."""

import sys

from torchward.findings import Finding, as_text, printable
from torchward.record import channel


def explain(error: BaseException, finding: Finding) -> None:
    """Attach `finding` to `error` as a note. Under `run` the fixes are left out, because `run` prints them last."""
    if channel.descriptor() is None:
        add_note(error, as_text(finding))
    else:
        add_note(error, "\n  ".join(map(printable, (finding.summary, *finding.details))))


def add_note(error: BaseException, text: str) -> None:
    """Attach `text` to `error`, so that it is printed even by a parent process that only gets the traceback."""
    note = f"torchward: {text}"
    if sys.version_info >= (3, 11):
        error.add_note(note)
    elif isinstance(error, OSError) and error.strerror is not None:
        error.strerror += f"\n{note}"
    elif not isinstance(error, KeyError) and all(isinstance(part, str) for part in error.args):
        error.args = (*error.args[:-1], "\n".join((*error.args[-1:], note)))
    else:  # Handlers read a key, or a code, from its place.
        error.args = (*error.args, note)
