"""The lines that torchward prints into a job's output and later reads back from its log.

Each line is written and recognized here, so that a change of wording cannot break the diagnosis.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

from torchward.findings.finding import Confidence, Severity
from torchward.findings.patterns import lazy_compile

PREFIX = "torchward: "

_SAMPLE = lazy_compile(
    rf"{PREFIX}(the (?:sample|batch) that failed .{{1,300}})|in <(loading samples? [^>]{{1,300}})>",
)
_EXITING = "exiting on "
_HEADING = lazy_compile(r"(?<![\w-])([a-z-]{4,30}) \((warning, )?(certain|likely|possible)\)(?: |$)")


class Heading(NamedTuple):
    """The start of a printed finding, such as `disk-full (certain)`."""

    cause: str
    confidence: Confidence
    severity: Severity

    def __str__(self) -> str:
        return f"{self.cause} ({'warning, ' * (self.severity == 'warning')}{self.confidence})"


def read_heading(line: str) -> Heading | None:
    """Return the heading near the start of a log line, if it has one."""
    found = _HEADING.search(line, 0, 200) if " (" in line else None
    return Heading(found[1], cast(Confidence, found[3]), "warning" if found[2] else "error") if found else None


def failed_sample(lookups: Sequence[str]) -> str:
    """Return the exception note for a sample that failed to load. `lookups` are like `dataset[3]`, outermost first."""
    return f"the sample that failed is {', which is '.join(lookups)}"


def failed_batch(indices: str) -> str:
    """Return the exception note for a batch that failed as a whole, as it does in `collate_fn`."""
    return f"the batch that failed holds the samples {indices}"


def loading_frame_name(index: str, *, batch: bool) -> str:
    """Return the function name that identifies a sample, or a batch, in the stack dump of a crashed worker."""
    return f"<loading {'samples' if batch else 'sample'} {index}>"


def read_failed_sample(line: str) -> str | None:
    """If a log line has one of the three texts above, return a sentence that names the sample."""
    if not (PREFIX in line or "<loading " in line) or not (found := _SAMPLE.search(line)):
        return None
    return f"{found[1][0].upper()}{found[1][1:]}." if found[1] else f"It was {found[2]}."


def saved_and_exiting(step: int, signal_name: str) -> str:
    """Return the line that a job prints when it has saved a checkpoint and exits because of a signal."""
    return f"{PREFIX}step {step} is saved; {_EXITING}{signal_name}"


def is_saved_and_exiting(line: str) -> bool:
    """Return whether a line is from `saved_and_exiting`. It is evidence of a signal, unlike torchward's other lines."""
    return f"{_EXITING}SIG" in line
