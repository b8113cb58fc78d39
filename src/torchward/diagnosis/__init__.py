"""From a log's text to ranked findings. It is pure: it opens no path that a log names.

`skimming` picks the lines worth reading, `lines` undoes their shape, `assembly` joins them into `events`, `judging`
tests each against the catalogue, `survival` and `ranking` separate cause from consequence, and `conclusions` words it.
"""

from traceback import format_exception

from torchward.findings import DamagedCheckpoint, Finding, SaveError

__all__ = ["explain"]


def explain(failure: BaseException | str) -> list[Finding]:
    """Why a job failed, root cause first, from an exception or the text of a log. Empty for an ordinary bug."""
    from torchward.diagnosis.reader import LogReader
    from torchward.host.platforms import current_platforms

    if isinstance(failure, str):
        reader, text = LogReader("log"), failure
    elif isinstance(failure, BaseException):
        if isinstance(failure, SaveError | DamagedCheckpoint) and failure.findings:
            return list(failure.findings)
        reader, text = LogReader("exception", current_platforms()), "".join(format_exception(failure))
    else:
        raise TypeError(f"explain takes an exception or a log's text, not {type(failure).__name__}")
    reader.feed(text.encode(errors="replace"))
    return list(reader.finish().findings)
