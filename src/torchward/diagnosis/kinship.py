"""Whether an error that a program only reported could have made the one that then ended it."""

import re

from torchward import causes
from torchward.causes.signs import SAMPLING, Standing
from torchward.diagnosis.events import Event
from torchward.diagnosis.frames import activities, tidying_up

FAILED_WRITES = ("disk-full", "disk-quota", "inodes-exhausted", "file-too-large", "storage-io-error")
_SPREADING = (*FAILED_WRITES, "fd-exhausted", "thread-limit", "shm-exhausted", "host-oom", "oom-killed", "gpu-fault")
"""What has run out, or is gone, breaks the rest of the program too, in nearly any way."""

_NOT_WRITTEN = (*FAILED_WRITES, "permission-denied", "read-only-filesystem", "missing-directory")
_NOT_LOADED = (
    "checkpoint-truncated",
    "checkpoint-corrupt",
    "checkpoint-incomplete",
    "git-lfs-pointer",
    "not-a-checkpoint",
)
_OF_ONE_FILE = ("corrupt-sample", "permission-denied", "read-only-filesystem", "missing-directory", "file-locked")

_OF_TENSORS = re.compile(r"RuntimeError: .{0,200}?\b(?:shapes?|sizes?|dtype|type|dim\w*|same device|grad\w*|nan)\b")
_MISTAKE = re.compile(
    r"(?:Key|Type|Value|Attribute|Index|Import|ModuleNotFound|ZeroDivision|Syntax|NotImplemented)Error\b"
    rf"|{_OF_TENSORS.pattern}"
)
_NOTHING_CAME = r"\bNone|fail|could ?n.t|unable|can.?t (?:load|find)|empty|(?:=|got )0\b|division by zero"
_HALF_BUILT = r"'(?-i:(?!Namespace|Tensor)[A-Z])\w+' object has no attribute"
_LEFT_BY = {
    **dict.fromkeys(_NOT_LOADED, rf"{_HALF_BUILT}|model|state|checkpoint|ckpt|weight|epoch|config"),
    **dict.fromkeys(("weights-only-blocked", "missing-class", "checkpoint-too-new"), _HALF_BUILT),
    "gpu-oom": rf"{_HALF_BUILT}|same device|should be the same|KeyError: '\w*loss",
    "address-in-use": "process group",
}
"""The words of the errors that a program runs into when it goes on without what each failure cost it."""

_GONE = re.compile(r"FileNotFoundError|No such file|does not exist|cannot be opened")
_CUT_SHORT = re.compile(r"JSONDecodeError|EOFError|UnpicklingError|BadZipFile|not fully written|cannot reshape array")
_POINTS_BACK = re.compile(r"\b(?:warning|error|log|reason|cause|exception)s? above\b", re.IGNORECASE)
_WEIGHTS = (".pt", ".pth", ".ckpt", ".safetensors")
_IN_A_STEP = re.compile(r"forward|backward|step|loss")
_START = 400
_LINES_APART = 10


def is_aside(event: Event) -> bool:
    """Whether a handler printed this, or it is a mere message."""
    return event.fate == "caught" or (event.fate == "unknown" and not event.is_exception and not event.frames)


def is_about_one_file(aside: Event) -> bool:
    """Whether it is the single line that a program prints for a file that it can do without."""
    return aside.cause in _OF_ONE_FILE and not aside.frames


def is_unrelated(aside: Event, end: Event) -> bool:
    """Whether `end` has a reason of its own. In doubt, it has none."""
    if aside.cause is None or aside.cause == end.cause or (aside.chain and aside.chain is end.chain):
        return False
    if end.verdict is None:
        left = "|".join(filter(None, (_NOTHING_CAME, _LEFT_BY.get(aside.cause))))
        mistake = _OF_TENSORS if aside.cause in _SPREADING else _MISTAKE
        return bool(mistake.match(end.text)) and not re.search(left, end.text[:_START], re.IGNORECASE)
    sign = end.verdict.sign
    if causes.follows(end.verdict.cause, aside.cause) or aside.cause in sign.or_else:
        return False
    if aside.cause in FAILED_WRITES and end.cause == "corrupt-sample":
        return False
    if sign.standing is Standing.ROOT:
        return sign.confidence == "certain" or aside.cause not in _SPREADING
    return end.cause in ("oom-killed", "preempted") and is_about_one_file(aside)


def spoiled_the_file(write: Event, end: Event) -> bool:
    """Whether `end` is the program missing, or failing to read, the file that an earlier write did not make."""
    if write.cause not in _NOT_WRITTEN or write.cause == end.cause:
        return False
    if _GONE.search(end.text, 0, _START):
        if write.path and end.path:
            return f"{end.path}/".startswith(f"{write.path.rstrip('/')}/")
        return write.cause in FAILED_WRITES and (end.path or "").endswith(_WEIGHTS)
    reads_a_file = any(frame.function == "load" for frame in end.frames)
    return write.cause in FAILED_WRITES and end.is_bug and reads_a_file and bool(_CUT_SHORT.search(end.text, 0, _START))


def points_back_to(end: Event, earlier: Event) -> bool:
    """Whether `end` only refers its reader to an exception that was logged just before it."""
    just_before = earlier.is_exception and end.line - earlier.line <= _LINES_APART + 3 * len(end.frames)
    return just_before and earlier.standing is Standing.ROOT and end.is_bug and bool(_POINTS_BACK.search(end.text))


def broke_off_a_step(event: Event) -> bool:
    """Whether a rank caught this in mid-training, and so missed a collective that the other ranks are in."""
    in_training = event.moment.progress > 0 or any(_IN_A_STEP.search(frame.function) for frame in event.frames)
    if not (event.is_bug and event.frames):
        return in_training and event.cause in ("gpu-oom", "host-oom")
    beside_the_step = tidying_up(event.frames) or SAMPLING in activities(event.frames)
    return in_training and not beside_the_step and bool(_MISTAKE.match(event.text))
