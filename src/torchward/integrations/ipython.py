"""`%load_ext torchward`: guard the kernel, and put the finding under each cell that fails of its machine."""

import sys
from dataclasses import replace
from typing import Any

from torchward.diagnosis import explain
from torchward.findings import DamagedCheckpoint, SaveError, as_text, root_cause
from torchward.guard import protect


def load_ipython_extension(shell: Any) -> None:
    protect()
    shell.events.register("post_run_cell", _explain_failure)


def unload_ipython_extension(shell: Any) -> None:
    """Stop explaining. The guard stays, since the session's objects may hold what it replaced."""
    shell.events.unregister("post_run_cell", _explain_failure)


def _explain_failure(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    if error is None or isinstance(error, SaveError | DamagedCheckpoint):  # These print their own findings.
        return
    if finding := root_cause(explain(error)):
        print(f"\ntorchward: {as_text(replace(finding, evidence=()))}", file=sys.stderr)
