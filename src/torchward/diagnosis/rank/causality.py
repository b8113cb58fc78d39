"""Decide whether an earlier error, which the program handled, caused the one that ended it."""

import re

from torchward import causes
from torchward.causes import Trait
from torchward.causes.signs import SAMPLING, Priority
from torchward.diagnosis.events import FailureEvent
from torchward.diagnosis.match.frame_facts import frame_facts
from torchward.diagnosis.parse.frames import is_in_cleanup
from torchward.findings.patterns import lazy_compile

_TENSOR_ERROR = lazy_compile(r"RuntimeError: .{0,200}?\b(?:shapes?|sizes?|dtype|type|dim\w*|same device|grad\w*|nan)\b")
_PROGRAMMING_ERROR = lazy_compile(
    r"(?:Key|Type|Value|Attribute|Index|Import|ModuleNotFound|ZeroDivision|Syntax|NotImplemented)Error\b"
    rf"|{_TENSOR_ERROR.pattern}"
)
_MISSING_RESULT = r"\bNone|fail|could ?n.t|unable|can.?t (?:load|find)|empty|(?:=|got )0\b|division by zero"
_FILE_MISSING = lazy_compile(r"FileNotFoundError|No such file|does not exist|cannot be opened")
_FILE_TRUNCATED = lazy_compile(
    r"JSONDecodeError|EOFError|UnpicklingError|BadZipFile|not fully written|cannot reshape array"
)
_SEE_ABOVE = lazy_compile(r"\b(?:warning|error|log|reason|cause|exception)s? above\b", re.IGNORECASE)
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")
_TRAINING_STEP = lazy_compile(r"forward|backward|step|loss")
_MESSAGE_START = 400
_LINES_APART = 10
_UNREADABLE = Trait.DAMAGED_FILE | Trait.WRONG_FORMAT
_CRASH = Trait.DEAD_WORKER | Trait.BREAKS_PROCESS
_NOT_WRITTEN = Trait.FAILED_WRITE | Trait.REFUSED_WRITE


def is_consequence(event: FailureEvent, root: FailureEvent) -> bool:
    """Return whether `root`, having a known cause, accounts for `event`."""
    if event.match is None or event.cause is None or root.cause is None:
        return False
    explained = causes.follows(event.cause, root.cause) or root.cause in event.match.sign.or_else
    return explained or event.priority is not Priority.ROOT


def is_skipped_file(handled: FailureEvent) -> bool:
    """Return whether this is the single line that a program prints for a file that it can do without."""
    return handled.has(Trait.SINGLE_FILE) and not handled.frames


def is_unrelated(handled: FailureEvent, fatal: FailureEvent) -> bool:
    """Return whether `fatal` has a cause of its own. When in doubt, return false."""
    if handled.cause is None:
        return False
    if handled.cause == fatal.cause:  # Only the guard can tell that these were two different files.
        return bool(handled.finding and handled.has(_UNREADABLE) and fatal.frames and fatal.finding != handled.finding)
    if handled.has(Trait.SETUP) and fatal.has(Trait.MEMORY_KILL | Trait.STOP_REQUEST):
        return True
    breaks_process = handled.has(Trait.BREAKS_PROCESS)
    if fatal.match is None:
        expected = "|".join(filter(None, (_MISSING_RESULT, causes.get(handled.cause).later_errors)))
        is_mistake = (_TENSOR_ERROR if breaks_process else _PROGRAMMING_ERROR).match(fatal.text)
        return bool(is_mistake) and not re.search(expected, fatal.text[:_MESSAGE_START], re.IGNORECASE)
    if causes.follows(fatal.match.cause, handled.cause) or handled.cause in fatal.match.sign.or_else:
        return False
    if handled.has(Trait.FAILED_WRITE) and fatal.has(Trait.DAMAGED_FILE):
        return False
    if fatal.match.sign.priority is Priority.ROOT:
        return fatal.is_certain or not breaks_process
    return fatal.has(Trait.MEMORY_KILL | Trait.STOP_REQUEST) and is_skipped_file(handled)


def led_to(report: FailureEvent, later: FailureEvent) -> bool:
    """Return whether a fault in the set-up, which a library only reported, explains a later failure."""
    if report.cause is None or not report.has(Trait.SETUP):
        return False
    if later.cause:
        crashed = later.priority is not Priority.ROOT and later.has(_CRASH) and report.impact != "minor"
        return crashed or later.cause == report.cause or causes.follows(later.cause, report.cause)
    expected = causes.get(report.cause).later_errors
    return bool(expected and re.search(expected, later.text[:_MESSAGE_START])) and not _TENSOR_ERROR.match(later.text)


def fell_back(load: FailureEvent, later: FailureEvent) -> bool:
    """Return whether the handler of a failed load got past it, and then raised `later` for a reason of its own."""
    if not load.has(_UNREADABLE) or load.has(Trait.SINGLE_FILE) or later.is_secondary:
        return False
    if later.finding and load.finding:
        return later.finding != load.finding
    if later.has(_UNREADABLE | _NOT_WRITTEN):
        return False  # The handler may have tried another loader on the same file, or an emergency save.
    return (load.recovered or later.is_certain) and is_unrelated(load, later)


def broke_the_file(write: FailureEvent, fatal: FailureEvent) -> bool:
    """Return whether `fatal` is about a file that is missing or incomplete because `write` failed."""
    if not write.has(_NOT_WRITTEN) or write.cause == fatal.cause:
        return False
    if _FILE_MISSING.search(fatal.text, 0, _MESSAGE_START):
        if write.path and fatal.path:
            return f"{fatal.path}/".startswith(f"{write.path.rstrip('/')}/")
        return write.has(Trait.FAILED_WRITE) and (fatal.path or "").endswith(_CHECKPOINT_SUFFIXES)
    reads_a_file = fatal.is_bug and any(frame.function == "load" for frame in fatal.frames)
    return (
        write.has(Trait.FAILED_WRITE) and reads_a_file and bool(_FILE_TRUNCATED.search(fatal.text, 0, _MESSAGE_START))
    )


def refers_to(fatal: FailureEvent, earlier: FailureEvent) -> bool:
    """Return whether `fatal` only says "see the error above", and `earlier` was logged just before it."""
    just_before = earlier.is_exception and fatal.line - earlier.line <= _LINES_APART + 3 * len(fatal.frames)
    return just_before and earlier.priority is Priority.ROOT and fatal.is_bug and bool(_SEE_ABOVE.search(fatal.text))


def abandoned_a_step(event: FailureEvent) -> bool:
    """Return whether a rank caught this during a training step, and so skipped a collective that the others entered."""
    in_training = event.position.progress > 0 or any(_TRAINING_STEP.search(frame.function) for frame in event.frames)
    if not (event.is_bug and event.frames):
        return in_training and event.has(Trait.FAILED_ALLOCATION)
    outside_the_step = is_in_cleanup(event.frames) or SAMPLING in frame_facts(event.frames)
    return in_training and not outside_the_step and bool(_PROGRAMMING_ERROR.match(event.text))
