"""Debug logging: with `TORCHWARD_DEBUG=1`, each fallback and each decision of the guard is printed with its reason."""

import os
from contextlib import suppress

_ENABLED = os.environ.get("TORCHWARD_DEBUG", "") not in ("", "0")


def debug(message: str, *values: object) -> None:
    """Print `message % values` on standard error if `TORCHWARD_DEBUG` is set.

    This avoids the `logging` module, whose configuration belongs to the job.
    """
    if _ENABLED:
        with suppress(OSError):
            os.write(2, f"torchward[{os.getpid()}] debug: {message % values}\n".encode(errors="backslashreplace"))
