"""Find out why a job failed. This is the only package that chooses a root cause.

A log passes through four stages: `read` (bytes to lines), `parse` (lines to events), `match` (events to causes) and
`rank` (causes to a root cause). `report` writes the findings, and `reader` runs it all. No stage opens a path that a
log names.
"""

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from torchward.findings import DamagedCheckpoint, Finding, SaveError

if TYPE_CHECKING:
    from torchward.diagnosis.events import Log

__all__ = ["explain"]


def explain(failure: BaseException | str | os.PathLike[str]) -> list[Finding]:
    """Find out why a job failed.

    Args:
        failure: An exception, the text of a log, or the path of a log file or of a folder of per-rank logs. A string is
            taken as a path if that path exists, or if it is one word that looks like a log's name.

    Returns:
        The findings, root cause first, with secrets masked. There is no error among them if the job succeeded or died
        of an ordinary bug.

    Raises:
        OSError: The path cannot be read.
        ValueError: The file is empty or binary, or the folder holds no log.
        TypeError: `failure` has any other type.

    Example:
        >>> try:
        ...     train()
        ... except Exception as error:
        ...     for finding in torchward.explain(error):
        ...         print(finding.cause, finding.confidence, finding.summary)
        ...     raise
        >>> torchward.explain("job.log")[0].cause
        'disk-full'
    """
    from traceback import format_exception

    from torchward.diagnosis.reader import Diagnosis, LogReader, diagnose
    from torchward.host.platforms import current_platforms

    if isinstance(failure, SaveError | DamagedCheckpoint) and failure.findings:
        diagnosis = Diagnosis(tuple(failure.findings))
    elif isinstance(failure, os.PathLike) or (isinstance(failure, str) and _is_path(failure)):
        diagnosis = diagnose(_read_logs(os.path.expanduser(failure)))
    elif isinstance(failure, str | BaseException):
        text = failure if isinstance(failure, str) else "".join(format_exception(failure))
        reader = LogReader("log") if isinstance(failure, str) else LogReader("exception", current_platforms())
        reader.feed(text.encode(errors="replace"))
        diagnosis = reader.finish(live=not isinstance(failure, str))
    else:
        raise TypeError(f"explain takes an exception or a log's text or path, not {type(failure).__name__}")
    return list(diagnosis.masked().findings)


def _is_path(text: str) -> bool:
    from torchward.diagnosis.read.files import LOG_NAME

    if "\n" in text:
        return False
    looks_like_one = text.split() == [text] and (LOG_NAME.search(text) or text.startswith(("/", "./", "~/")))
    return bool(looks_like_one) or os.path.exists(os.path.expanduser(text))


def _read_logs(path: str) -> list["Log"]:
    from torchward.diagnosis.read.files import NO_LOG_IN_FOLDER, NotALogError, logs_in
    from torchward.diagnosis.reader import read_log

    if not os.path.isdir(path):
        with open(path, "rb") as stream:
            return [read_log(stream, path)]
    logs = []
    for name in logs_in(path):
        with suppress(NotALogError):
            logs += _read_logs(name)
    if not logs:
        raise NotALogError(f"{path} {NO_LOG_IN_FOLDER}")
    return logs
