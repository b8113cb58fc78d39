"""Decide what one event is: a sign of a cause, an ordinary error, an echo of another error, or nothing at all."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache

from torchward.causes.signs import LOADING, NO_FRAMES, RAISED, RESTORING, SAMPLING, SAVING, Fact, Standing, signal
from torchward.diagnosis import facts as spellings
from torchward.diagnosis import matching, roles
from torchward.diagnosis.events import Event
from torchward.diagnosis.frames import activities, awaits_another_process
from torchward.diagnosis.surroundings import failed_path
from torchward.diagnosis.wordings import anchor, offset_in, position, squeeze

_LONGEST_TEXT = 32_000
_LONGEST_CONTEXT = 200
_WITHOUT_DIGITS = dict.fromkeys(map(ord, "0123456789;"))
_CRASHES = frozenset(map(signal, ("SEGV", "ILL", "FPE")))
_FAILED_IMPORTS = ("ModuleNotFoundError", "ImportError")
_HARMLESS = "AttributeError: 'MessageFactory' object"  # Importing TensorFlow prints it, and goes on.
_NATIVE_ERRORS = ("CUDA error:", "what(): [enforce fail")
_INTERRUPTS = ("KeyboardInterrupt", "TERM_OWNER")
_RANK = re.compile(r"\[Rank (\d{1,6})\]|local_rank: (\d{1,6}) \(pid|process (\d{1,6}) terminated")
_NAMED_CLASS = re.compile(r"(?:(?<=no attribute )|(?<=name ))'\w+Error'")
_ECHOES = (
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
def _clues() -> tuple[str, ...]:
    anchors = {*matching.anchors(), *spellings.CLUES, *map(anchor, (*_ECHOES, *_INTERRUPTS, *_NATIVE_ERRORS))}
    return tuple({clue.translate(_WITHOUT_DIGITS) for clue in anchors})


@lru_cache(maxsize=512)
def _has_clue(letters: str) -> bool:
    return any(map(letters.__contains__, _clues()))


@lru_cache(maxsize=64)
def _is_echo(words: str) -> bool:
    return any(position(echo, words) is not None for echo in _ECHOES)


def may_matter(words: str) -> bool:
    """A quick test of squeezed text. Lines that differ only in their numbers cost one test in all."""
    return _has_clue(words.translate(_WITHOUT_DIGITS))


def judge(event: Event, following: Sequence[str] = (), before: str = "") -> bool:
    """Complete `event`, and say whether it matters. `event.path` comes in as the last weights that the log named.

    The `following` lines are the rest of an exception's message. After any other message they only complete a wrapped
    wording and, like the line `before`, give it context.
    """
    whole = " ".join([event.text, *following])[:_LONGEST_TEXT]
    words = squeeze(_NAMED_CLASS.sub(_blank, whole))
    report = spellings.shell_report(event.text)
    if not (event.is_exception or event.frames or report or may_matter(words)):
        return False
    limit = len(words) if event.is_exception else len(squeeze(event.text))
    facts = {*spellings.facts_in(words, limit), *([report] if report else ())}
    deaths = facts & spellings.DEATHS
    if event.is_exception:
        event.text = whole
        facts.add(RAISED)
    facts.update(activities(event.frames) if event.frames else [NO_FRAMES])
    _locate(event, facts)
    context = squeeze(f"|{before[-_LONGEST_CONTEXT:]}|" + (f"<file {event.path}>" if event.path else ""))
    if verdict := matching.match(words + context, limit, frozenset(facts)):
        event.verdict = verdict._replace(offset=offset_in(whole, verdict.offset))
    own = words[:limit]
    event.interrupt = signal("INT") in facts or any(anchor(word) in own for word in _INTERRUPTS)
    is_native = not event.is_exception and any(anchor(word) in own for word in _NATIVE_ERRORS)
    crashed = event.interrupt or is_native or not _CRASHES.isdisjoint(deaths)
    event.echo = not crashed and (_is_echo(own) or awaits_another_process(event.frames))
    if not event.is_exception and (deaths or _is_an_ending(event)):
        if deaths and not report and roles.foresees_a_signal(event.text):
            return False
        event.fate = "mild" if roles.is_prose(event.text) else "unknown" if roles.is_notice(event.text) else "fatal"
    if event.fate == "caught" and not event.verdict and event.text.startswith(_FAILED_IMPORTS):
        event.fate = "mild"  # Programs report each optional package that they could not import, and go on.
    if not event.frames and event.text.startswith(_HARMLESS):
        event.fate = "mild"
    if event.rank is None and (rank := _RANK.search(event.text, 0, 400)):
        event.rank = int(rank[rank.lastindex or 0])
    return bool(event.verdict or crashed or (event.text and (event.is_exception or event.echo)))


def _is_an_ending(event: Event) -> bool:
    return event.cause == "preempted" or (event.cause == "oom-killed" and event.standing is not Standing.LAST_RESORT)


def _blank(named: re.Match[str]) -> str:
    """An exception's class that is only spoken of, as a name that is not defined, is no evidence."""
    return "_" * len(squeeze(named[0]))


def _locate(event: Event, facts: set[Fact]) -> None:
    """Weights that the log named just before an error are the file in question, unless its frames say otherwise."""
    named, event.path = event.path, failed_path(event)
    if named and facts.isdisjoint({SAVING, SAMPLING}):
        facts.add(RESTORING)
        if LOADING in facts or NO_FRAMES in facts:
            event.path = event.path or named
