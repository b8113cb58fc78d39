"""Read the stacks that `faulthandler` prints after a crash, and give the crash the one of its thread."""

from torchward.diagnosis.events import FailureEvent
from torchward.diagnosis.parse.frames import parse_frame

_MOST_FRAMES = 100


def is_crash(text: str) -> bool:
    """Return whether this is the line with which `faulthandler` starts."""
    return "Fatal Python error" in text or "Windows fatal exception" in text


class CrashStackParser:
    """Follows one process's output."""

    def __init__(self) -> None:
        self._crash: FailureEvent | None = None
        self._in_stack = self._is_its_thread = False

    def note(self, message: FailureEvent) -> None:
        """Take a line that is no part of a stack."""
        self._in_stack = False
        if is_crash(message.text):
            self._crash = message

    def take(self, text: str) -> bool:
        """Consume a line if it belongs to the stacks of a crash."""
        if (crash := self._crash) is None:
            return False
        if "(most recent call first)" in text:
            self._in_stack, self._is_its_thread = True, not crash.frames and not text.lstrip().startswith("Thread")
            return True
        if self._in_stack and (parsed := parse_frame(text)):
            if self._is_its_thread and len(crash.frames) < _MOST_FRAMES:
                crash.frames = (parsed[0], *crash.frames)
            return True
        self._in_stack &= "Traceback" not in text
        return False
