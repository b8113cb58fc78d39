"""Telling the user what `Checkpoints` did."""

import logging
import sys
from contextlib import suppress

from torchward.findings import printable

_log = logging.getLogger("torchward")


def notify(message: str) -> None:
    """Log a warning to the `torchward` logger, and print it on standard error unless the logger does so already."""
    message = printable(f"torchward: {message.removeprefix('torchward: ')}")
    _log.warning("%s", message)
    handlers = _log.handlers + (logging.root.handlers if _log.propagate else [])
    printed = not handlers or any(getattr(handler, "stream", None) is sys.stderr for handler in handlers)
    if _log.isEnabledFor(logging.WARNING) and not printed:
        with suppress(OSError, ValueError):  # Standard error may be closed.
            print(message, file=sys.stderr, flush=True)
