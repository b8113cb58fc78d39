"""Verifying every `torch.load`, and diagnosing the file when a load fails.

torch writes a CRC-32 for each record and never checks it, so a flipped bit loads as a wrong number.
"""

import io
import os
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO

from torchward import formats
from torchward.findings import Finding, Fix, printable, root_cause
from torchward.findings.debug import debug
from torchward.findings.interruptions import is_interruption
from torchward.findings.notes import PREFIX
from torchward.formats.errors import FormatFault
from torchward.guard.keep import keep_when_overwritten
from torchward.guard.messages import explain
from torchward.guard.safety import Unsupported, contained, report_unprotected
from torchward.record import channel, events
from torchward.serialization import internals
from torchward.serialization.verified_reader import plain_file, unpickle_verified, verify_whole

if TYPE_CHECKING:
    from torchward.formats import CheckResult

_CHECKSUMS = "the checksums of torch.load"
_FAILED_LOADS = "the check of a file that fails to load"
_ALREADY_CHECKED = "_torchward_checked"  # An attribute of the errors that this module raises.
_SKIP_VERIFICATION = Fix(
    "If the file was edited in place on purpose, load it unverified: add `--without verify` to `torchward run`, or set "
    "TORCHWARD_WITHOUT=verify."
)
# Errors that have nothing to do with damage. Jobs catch them and retry, which must not cost a pass over the file.
_NOT_DAMAGE = re.compile(
    "Unsupported (global|class)|was not an allowed global|Attempting to deserialize|out of memory|allocate"
)

_failure_was_reported = False
_loads_to_report = 20  # A dataset may load a file for each sample.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=lambda: globals().update(_loads_to_report=0))


def verify_checksums(torch: ModuleType) -> None:
    if not internals.can_hook_load():
        raise Unsupported("this version is not one that torchward knows, or another library has replaced it")
    internals.hook_every_load(
        lambda archive: _outside_compiler(_load_archive, archive),
        lambda file, start: _outside_compiler(_check_torchscript, file, start),
    )


def check_failed_loads(torch: ModuleType) -> None:
    internals.after_every_load(lambda file, error: _outside_compiler(_after_load, file, error))


def hide_from_compiler(dynamo: Any) -> None:
    """Keep `torch.compile` from tracing the guard when a compiled function calls `torch.load`."""
    global _outside_compiler
    _outside_compiler = dynamo.disable(_call)


def _call(function: Callable[..., Any], *arguments: object) -> Any:
    return function(*arguments)


_outside_compiler = _call


def _load_archive(archive: internals.TorchArchive) -> Any:
    try:
        return unpickle_verified(archive)
    except FormatFault as fault:
        raise _error_for(fault, archive.file, archive.start) from None
    except Exception as error:
        if is_interruption(error) or not _was_raised_by_torchward(error):
            raise
        failure = error.with_traceback(None)  # Its frames hold the tensors that were loaded so far.
    debug("loading again with torch's own reader, after %r", failure)
    loaded = archive.unpickle()  # If torch cannot read the file either, the job gets torch's error.
    report_unprotected(_CHECKSUMS, failure)
    return loaded


def _was_raised_by_torchward(error: Exception) -> bool:
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith("torchward.")


def _check_torchscript(file: BinaryIO, start: int) -> None:
    """TorchScript is read by C++ code that cannot be given a reader, so it is verified in a pass of its own."""
    error = None
    with contained(_CHECKSUMS):
        if (result := verify_whole(file, start, _name_of(file))).verdict == "damaged":
            error = _refuse(result, file)
    if error is not None:
        raise error


def _error_for(fault: FormatFault, file: BinaryIO, start: int) -> RuntimeError:
    """Check the whole file, so that the error names every damaged tensor and not only the first."""
    from torchward.formats.damage import damaged

    name, result = _name_of(file), None
    with contained(_FAILED_LOADS):
        result = verify_whole(file, start, name)
    if result is not None and result.verdict == "ok":
        return _load_error(
            f"{printable(f'{name} {fault}')} on one reading, and not on the next. Either it was being rewritten, or "
            "the storage or the memory returned wrong bytes. Load it again."
        )
    return _refuse(result if result and result.verdict == "damaged" else damaged(name, "torch-zip", fault), file)


def _refuse(result: "CheckResult", file: BinaryIO) -> RuntimeError:
    """Report a damaged file, and return the error. A script may print only `str(error)`, so that holds the fixes."""
    finding = replace(result.findings[0], fixes=(*result.findings[0].fixes, _SKIP_VERIFICATION))
    with contained(_FAILED_LOADS):
        _report(result, finding, _path_of(file))
    fixes = [" ".join(filter(None, (fix.text, fix.command))) for fix in finding.fixes]
    lines = "\n  ".join(map(printable, (finding.summary, *finding.details, *fixes)))
    return _load_error(f"the checkpoint is corrupt.\n{PREFIX}{lines}")


def _load_error(message: str) -> RuntimeError:
    """Return a plain `RuntimeError`, which is what torch raises for a corrupt archive."""
    error = RuntimeError(f"torch.load failed: {message}")
    setattr(error, _ALREADY_CHECKED, True)
    return error


def _after_load(file: Any, error: BaseException | None) -> None:
    global _failure_was_reported, _loads_to_report
    if error is None and _loads_to_report:  # From this, `report` tells whether a job continued or started over.
        _loads_to_report -= 1
        with contained(_FAILED_LOADS):
            if (path := _path_of(file)) is not None or not isinstance(file, io.BytesIO):  # That is any pickled tensor.
                channel.send(events.LoadFinished(path and os.path.abspath(path)))
    if error is None and not _failure_was_reported:
        return
    with contained(_FAILED_LOADS):
        if (path := _path_of(file)) is None:
            return
        if error is None:  # The script fell back to another file, so `run` must not blame the first for a later crash.
            _failure_was_reported = False
            channel.send(events.LoadRecovered())
        elif _may_be_damage(error):
            _diagnose(path, error)


def _may_be_damage(error: BaseException) -> bool:
    if is_interruption(error) or isinstance(error, ImportError | MemoryError) or hasattr(error, _ALREADY_CHECKED):
        return False
    return not _NOT_DAMAGE.search(str(error))


def _diagnose(path: str, error: BaseException) -> None:
    """If the file is bad, add the reason to torch's error, whose type stays as it is."""
    try:
        result = formats.verify(path)
    except OSError as reason:
        debug("cannot check %s after its load failed: %s", path, reason)
        return
    if result.is_bad and (finding := root_cause(result.findings)) is not None:
        explain(error, finding)
        _report(result, finding, path)


def _report(result: "CheckResult", finding: Finding, path: str | None) -> None:
    """Tell `run`, and protect the file: the script may catch the error, start afresh and save over it."""
    global _failure_was_reported
    _failure_was_reported = True
    channel.send(events.FaultSeen(finding))
    if path is not None and result.verdict == "damaged" and os.path.getsize(path):
        keep_when_overwritten(path, f"it {result.summary}")


def _path_of(file: Any) -> str | None:
    """Return the path of a regular file that is open for reading. `gzip.open` has a name too, but other bytes."""
    if (plain := plain_file(file)) is None or plain.closed or not plain.readable():
        return None
    name = getattr(plain, "name", None)
    return os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) and os.path.isfile(name) else None


def _name_of(file: object) -> str:
    return str(getattr(file, "name", "<file object>"))
