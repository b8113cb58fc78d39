"""Decide whether an event is a sign of a cause, an ordinary error, a report of another error, or irrelevant."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache

from torchward.causes import Trait
from torchward.causes.signs import (
    LOADING,
    LOSS_STAYS_NAN,
    NAMES_NAN,
    NO_FRAMES,
    RAISED,
    RESTORING,
    SAMPLING,
    SAVING,
    Fact,
    Priority,
    signal,
)
from torchward.diagnosis.events import FailureEvent, LogPosition
from torchward.diagnosis.match import signs
from torchward.diagnosis.match.frame_facts import frame_facts
from torchward.diagnosis.parse import codes, line_kinds
from torchward.diagnosis.parse.context import checkpoint_being_loaded, failed_path
from torchward.diagnosis.parse.frames import is_waiting_on_pipe
from torchward.diagnosis.parse.parser import is_structural
from torchward.diagnosis.phrases import WITHOUT_DIGITS, find_phrase, keyword, letter_keywords, normalize
from torchward.diagnosis.read.lines import clean_line
from torchward.findings.patterns import lazy_compile

_LONGEST_TEXT = 32_000
_LONGEST_CONTEXT = 200
_CRASHES = frozenset(map(signal, ("SEGV", "ILL", "FPE")))
_FAILED_IMPORTS = ("ModuleNotFoundError", "ImportError")
_HARMLESS = "AttributeError: 'MessageFactory' object"  # Importing TensorFlow prints this and continues.
_NATIVE_ERRORS = ("CUDA error:", "what(): [enforce fail")
_INTERRUPTS = ("KeyboardInterrupt", "TERM_OWNER")
_RANK = lazy_compile(r"\[Rank (\d{1,6})\]|local_rank: (\d{1,6}) \(pid|process (\d{1,6}) terminated")
_NAMED_CLASS = lazy_compile(r"(?:(?<=no attribute )|(?<=name ))'\w+Error'")
_NAN = lazy_compile(r"(?i)\bnans?\b|\b(?:non-?|not |in)finite\b(?! loop| recursion)")
_SECONDARY_ERRORS = (
    "ChildFailedError",
    "ProcessRaisedException",
    "ProcessExitedException",
    "process # terminated with",
    "CalledProcessError",
    "returned non-zero exit status",
    "failed (exitcode",
    "exits with return code",
    "Exited with exit code",
    "terminate called after throwing",
    "Caught * in DataLoader worker",
    "Caught * in pin memory thread",
    "Caught * in replica",
    "CheckpointException",
    "RayTaskError",
    "RayActorError",
    "ActorDiedError",
    "WorkerCrashedError",
    "RemoteTraceback",
    "BrokenProcessPool",
    "TerminatedWorkerError",
    "subprocesses has abruptly died",
    "Engine core initialization failed",
    "EngineDeadError",
    "BrokenPipeError",
    "ConnectionResetError",
    "queue.Empty",
    "SystemExit",
    "NCCL error",
    "ncclUnhandledCudaError",
    "DistBackendError",
    "can only test a child process",
    "No such process",
)


@cache
def _other_keywords() -> list[str]:
    return letter_keywords((*_SECONDARY_ERRORS, *_INTERRUPTS, *_NATIVE_ERRORS)) + [
        word.translate(WITHOUT_DIGITS) for word in codes.KEYWORDS
    ]


@lru_cache(maxsize=512)
def _has_keyword(letters: str) -> bool:
    """A quick filter. The caller removes digits, so that lines that differ only in numbers hit the cache."""
    return any(map(letters.__contains__, _other_keywords())) or any(signs.keywords().found_in(letters))


@lru_cache(maxsize=64)
def _is_secondary(words: str) -> bool:
    return any(find_phrase(phrase, words) is not None for phrase in _SECONDARY_ERRORS)


def is_notable(raw: str) -> bool:
    """Return whether the skimmer should pass this line of a long log to the parser."""
    if checkpoint_being_loaded(raw) or "exitcode" in raw or "Traceback" in raw:
        return True
    return any(
        is_structural(line) or classify(FailureEvent("", 0, LogPosition(), line.text)) for line in clean_line(raw)
    )


def classify(event: FailureEvent, following: Sequence[str] = (), before: str = "") -> bool:
    """Fill in the event's match, impact, path and rank, and return whether it is worth keeping.

    For an exception, `following` is the rest of its message. For any other event, `following` and `before` are the
    neighboring lines, which can complete a wrapped phrase or satisfy a sign's conditions. On entry, `event.path` is the
    last checkpoint that the log said it was loading.
    """
    whole = " ".join([event.text, *following])[:_LONGEST_TEXT]
    words = normalize(_NAMED_CLASS.sub(_blank, whole) if "Error'" in whole else whole)
    report = codes.signal_in_shell_report(event.text)
    is_known = event.is_exception or event.frames or report or LOSS_STAYS_NAN in event.facts
    if not (is_known or _has_keyword(words.translate(WITHOUT_DIGITS))):
        return False
    limit = len(words) if event.is_exception else len(normalize(event.text))
    facts = {*event.facts, *codes.facts_in(words, limit), *([report] if report else ())}
    deaths = facts & codes.SIGNAL_FACTS
    if event.is_exception:
        event.text = whole
        facts.update([RAISED, NAMES_NAN] if ("nan" in words or "finite" in words) and _NAN.search(whole) else [RAISED])
    facts.update(frame_facts(event.frames) if event.frames else [NO_FRAMES])
    _set_path(event, facts)
    context = normalize(f"|{before[-_LONGEST_CONTEXT:]}|" + (f"<file {event.path}>" if event.path else ""))
    if event.frames and event.frames[-1].source.startswith("assert "):
        context += normalize(f"<{event.frames[-1].source}>")
    event.match = signs.best_match(words + context, limit, frozenset(facts), event.frames)
    own = words[:limit]
    event.is_interrupt = signal("INT") in facts or any(keyword(word) in own for word in _INTERRUPTS)
    is_native = not event.is_exception and any(keyword(word) in own for word in _NATIVE_ERRORS)
    crashed = event.is_interrupt or is_native or not _CRASHES.isdisjoint(deaths)
    event.is_secondary = not crashed and (_is_secondary(own) or is_waiting_on_pipe(event.frames))
    is_memory_kill = event.has(Trait.MEMORY_KILL) and event.priority is not Priority.LAST_RESORT
    if not event.is_exception and (deaths or is_memory_kill or event.has(Trait.STOP_REQUEST)):
        if deaths and not report and line_kinds.describes_signal_handling(event.text):
            return False
        if line_kinds.is_prose(event.text):
            event.impact = "minor"
        else:
            event.impact = "unknown" if line_kinds.is_survivable_notice(event.text) else "fatal"
    if event.impact == "caught" and not event.match and event.text.startswith(_FAILED_IMPORTS):
        event.impact = "minor"  # Programs report each optional package that they could not import, and continue.
    if not event.frames and event.text.startswith(_HARMLESS):
        event.impact = "minor"
    if event.rank is None and (rank := _RANK.search(event.text, 0, 400)):
        event.rank = int(rank[rank.lastindex or 0])
    return bool(event.match or crashed or (event.text and (event.is_exception or event.is_secondary)))


def _blank(named: re.Match[str]) -> str:
    """Blank out a class name that is only mentioned, as in `name 'MemoryError' is not defined`."""
    return "_" * len(normalize(named[0]))


def _set_path(event: FailureEvent, facts: set[Fact]) -> None:
    """Use the checkpoint that the log last named as the failed file, unless the traceback says otherwise."""
    named, event.path = event.path, failed_path(event)
    if named and facts.isdisjoint({SAVING, SAMPLING}):
        facts.add(RESTORING)
        if LOADING in facts or NO_FRAMES in facts:
            event.path = event.path or named
