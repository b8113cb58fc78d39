"""The language in which a cause says how it shows in a log.

A term is a wording or a `Fact`. A wording matches whatever its case, spacing, quotes and line breaks; in it, `*` stands
for a short stretch of anything and `#` for a number.
"""

from enum import IntEnum
from typing import NamedTuple

from torchward.findings import Confidence


class Fact(str):
    """Something that is known of an error apart from its words: its number, its signal, what its frames were doing."""


SAVING = Fact("while writing a file")
LOADING = Fact("while loading a checkpoint")
RESTORING = Fact("in code that restores a model")
READING_INDEX = Fact("reading the index of a distributed checkpoint")
ASSIGNING = Fact("inside torch's `load_state_dict`")
SAMPLING = Fact("while reading a sample")
SHARING = Fact("while sharing memory between processes")
SPAWNING = Fact("while starting a process")
COMMUNICATING = Fact("in torch.distributed")
CONNECTING = Fact("while the ranks connect")
FORKED = Fact("in a forked process")
UNPICKLING = Fact("inside torch's unpickler")
READING_ARRAY = Fact("while numpy reads an array from a file")
EXECUTING = Fact("while starting another program")
COPYING = Fact("in `copy.deepcopy`")
RECEIVING = Fact("while receiving a batch")
STOPPING_WORKERS = Fact("while the DataLoader ends its own workers")
REIMPORTING = Fact("a new process that starts another while it imports the main script")
RAISED = Fact("as an exception")
NO_FRAMES = Fact("with no traceback")
IN_WORKER = Fact("in a DataLoader worker")


HALF_BUILT_OBJECT = r"'(?-i:(?!Namespace|Tensor)[A-Z])\w+' object has no attribute"


def errno(number: int) -> Fact:
    """An error number as Linux counts them. The text beside it may be in any language."""
    return Fact(f"errno {number}")


def winerror(number: int) -> Fact:
    return Fact(f"WinError {number}")


def signal(name: str) -> Fact:
    """A process ended by this signal, in any shell's or launcher's words."""
    return Fact(f"death by SIG{name}")


def file_named(*patterns: str) -> tuple[str, ...]:
    """Wordings for the path in question, whether the message, a frame's code or an earlier line names it."""
    return tuple(f"<file {pattern}>" for pattern in patterns)


class Standing(IntEnum):
    """How far a sign gives way to the other failures in the same log."""

    ROOT = 0
    AFTERMATH = 1
    """Any failure elsewhere in the job, even an ordinary bug, leaves this sign too."""
    LAST_RESORT = 2
    """It says so little that it counts only where nothing else does."""


class Sign(NamedTuple):
    """Any of `terms`, beside any of `given`, during any of `during`, and without any of `unless`.

    `or_else` names, in order, the causes that leave the same sign.
    """

    confidence: Confidence
    terms: tuple[str, ...]
    given: tuple[str, ...]
    during: tuple[Fact, ...]
    unless: tuple[str, ...]
    or_else: tuple[str, ...]
    standing: Standing


class _Grade:
    def __init__(self, confidence: Confidence) -> None:
        self._confidence = confidence

    def __call__(
        self,
        *terms: str,
        given: tuple[str, ...] = (),
        during: tuple[Fact, ...] = (),
        unless: tuple[str, ...] = (),
        or_else: tuple[str, ...] = (),
        standing: Standing = Standing.ROOT,
    ) -> Sign:
        return Sign(self._confidence, terms, given, during, unless, or_else, standing)


certain, likely, possible = _Grade("certain"), _Grade("likely"), _Grade("possible")
