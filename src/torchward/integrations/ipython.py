"""`%load_ext torchward`: guard the notebook's kernel, and explain each cell that fails because of the machine."""

import sys
from dataclasses import replace
from traceback import format_exception_only
from typing import Any

from torchward.diagnosis import explain
from torchward.findings import as_text, root_cause
from torchward.findings.notes import read_heading
from torchward.guard import protect


def load_ipython_extension(shell: Any) -> None:
    """Start the guard, and print a diagnosis under each failed cell. IPython calls this for `%load_ext`."""
    protect()
    shell.events.register("post_run_cell", _explain_failure)


def unload_ipython_extension(shell: Any) -> None:
    """Stop printing diagnoses. The guard stays, because live objects may refer to the functions that it installed."""
    shell.events.unregister("post_run_cell", _explain_failure)


def _explain_failure(result: Any) -> None:
    error = getattr(result, "error_in_exec", None)
    if error is None or any(map(read_heading, "".join(format_exception_only(error)).splitlines())):
        return  # The errors of the library and of the guard print their own findings.
    if finding := root_cause(explain(error)):
        print(f"\ntorchward: {as_text(replace(finding, evidence=()))}", file=sys.stderr)
