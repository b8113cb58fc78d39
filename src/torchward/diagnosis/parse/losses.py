"""Follow the training loss that a log prints, to see whether it ends as NaN."""

import re
from collections.abc import Callable

from torchward.causes.signs import LOSS_STAYS_NAN
from torchward.diagnosis.events import FailureEvent
from torchward.findings.patterns import lazy_compile

_START = 600
_FEWEST_WITHOUT_A_NUMBER = 3  # Some progress bars show NaN until the first step has ended.
_LOSS = lazy_compile(
    r"(?P<name>[\w/]{0,20} ?)loss(?![_ ]?(?:scal|weight))[\w/]{0,20}['\"]?(?: is| ?[:=|(]| ) {0,8}(?:tensor\()?"
    r"(?:(?P<nan>-?(?:nan|inf)\b|0\.0, 'grad_norm': nan)|-?\d)",
    re.IGNORECASE,
)
_YOLO_ROW = lazy_compile(r"\d/\d+ +[\d.]+G +(?:(?P<nan>nan)|\d)")
_PAST_THE_START = lazy_compile(
    r"(?i)(?:epoch\W{1,3}(?:[2-9]|[1-9]\d)|(?:step|iter)\w*\W{1,3}[1-9]\d|\| +[1-9]\d+/\d).*nan"
)
_NOT_TRAINING = lazy_compile(r"val|test|best|min|prev", re.IGNORECASE)
_SKIPPED = lazy_compile(r"skip|ignor|\bif\b", re.IGNORECASE)


def _training_loss(text: str) -> re.Match[str] | None:
    if "oss" in text or "OSS" in text:
        losses = _LOSS.finditer(text, 0, _START)
        return next((found for found in losses if not _NOT_TRAINING.search(found["name"])), None)
    return _YOLO_ROW.search(text, 0, _START) if "G  " in text else None


def shows_nan_loss(text: str) -> bool:
    """Return whether a line logs a training loss that is NaN or infinite."""
    return bool((loss := _training_loss(text)) and loss["nan"])


class LossTracker:
    """`event` is the first line since the last finite loss, at the position of the last."""

    def __init__(self) -> None:
        self._first: FailureEvent | None = None
        self._lines = 0
        self._last_text = ""
        self._was_finite = False

    def take(self, text: str, make_event: Callable[[], FailureEvent] | None = None) -> None:
        """Read a line. Without `make_event`, only a finite loss counts."""
        if (loss := _training_loss(text)) is None:
            return
        if not loss["nan"]:
            self._first, self._lines, self._was_finite = None, 0, True
        elif make_event and not _SKIPPED.search(text, 0, _START):
            event = make_event()
            self._first = self._first or event
            self._first.position, self._first.facts = event.position, (LOSS_STAYS_NAN,)
            self._lines += text != self._last_text or "%" not in text
            self._last_text = text

    @property
    def event(self) -> FailureEvent | None:
        if self._first is None or self._was_finite or self._lines >= _FEWEST_WITHOUT_A_NUMBER:
            return self._first
        return self._first if _PAST_THE_START.search(self._last_text, 0, _START) else None
