"""Which of a log's errors the job lived through."""

from collections.abc import Iterator
from dataclasses import replace

from torchward.causes.signs import Standing
from torchward.diagnosis.events import Event, Log, Moment
from torchward.diagnosis.frames import users_frame
from torchward.diagnosis.kinship import is_about_one_file, is_aside, is_unrelated
from torchward.diagnosis.roles import is_notice

_SOME_PROGRESS = 3
_MUCH_PROGRESS = 10
_PROGRESS_AFTER_SUCCESS = 50
_LINES_WITHIN_REACH = 40
_LINES_PER_FRAME = 3
_WAITING_FOR_OTHERS = ("peer-lost", "collective-timeout")
_NO_END = (None, *_WAITING_FOR_OTHERS)


def with_survival(log: Log) -> Iterator[tuple[Event, bool]]:
    """Each event, as a link of its chain, and whether the job went on after it."""
    ending = _Ending(log, [_in_its_chain(event) for event in log.events])
    return ((event, ending.outlived(event)) for event in ending.events)


def _in_its_chain(event: Event) -> Event:
    """A chain is one failure: all its links share a fate, and those that show no cause echo the one that does."""
    chain = event.chain
    if len(chain) < 2:
        return event
    fate = "fatal" if any(link.fate == "fatal" for link in chain) else chain[-1].fate
    explained = any(link.cause not in (None, "peer-lost") for link in chain)
    rank = next((link.rank for link in (event, *chain) if link.rank is not None), None)
    return replace(
        event,
        fate="mild" if "mild" in (chain[0].fate, chain[-1].fate) and fate != "fatal" else fate,
        rank=rank,
        echo=event.echo or (explained and not event.cause and not event.interrupt),
    )


class _Ending:
    """How a log ends: its last failure of any kind, its last of its own, its last death and its last fatal bug."""

    def __init__(self, log: Log, events: list[Event]) -> None:
        self.events, self._log = events, log
        grave = [event for event in reversed(events) if event.fate != "mild"]
        own = (event for event in grave if event.is_bug or event.cause not in (None, *_WAITING_FOR_OTHERS))
        self._failure = next(iter(grave), None)
        self._own_failure = next((event for event in own if event.fate != "caught"), None)
        self._death = next((event for event in grave if event.fate == "fatal"), None)
        self._bug = next((event for event in grave if event.fate == "fatal" and event.is_bug), None)
        ends = (event for event in grave if event.fate == "fatal" or (event.fate == "unknown" and event.frames))
        self._end = next((event for event in ends if event.is_bug or event.cause not in _NO_END), None)
        self._success = _final_success(log, grave)

    def outlived(self, event: Event) -> bool:
        progress = self._log.progress - event.moment.progress
        failed_later = self._failure is not None and self._failure.moment > event.moment
        succeeded = self._success is not None and self._success.order >= event.moment.order
        if event.fate == "mild":
            stalled = self._log.progress < _SOME_PROGRESS and self._log.lines - event.line <= _LINES_WITHIN_REACH
            return progress > 0 or succeeded or not (failed_later or (stalled and self._success is None))
        if _progress_between(event, self._own_failure) >= _SOME_PROGRESS:
            return True
        if event.fate == "fatal":
            # Standard output is buffered, so any amount of training may land in the log after the traceback.
            return succeeded and progress >= _SOME_PROGRESS and event.moment.progress > 0
        if is_aside(event) and self._end and self._end.moment > event.moment and is_unrelated(event, self._end):
            return True
        if self._death and self._death.moment > event.moment:
            progress = _progress_between(event, self._death)
        if progress >= _MUCH_PROGRESS or (succeeded and (progress or event.fate == "caught" or not event.is_exception)):
            return True
        if self._bug and self._bug.moment > event.moment:
            between = self._bug.line - event.line - _LINES_PER_FRAME * len(self._bug.frames)
            return between > _LINES_WITHIN_REACH or _progress_between(event, self._bug) > 1
        is_last = not failed_later or (self._failure is not None and self._failure.chain is event.chain)
        if is_aside(event) and is_last and _went_on(event, progress):
            return True
        slight = not event.is_exception and event.standing is Standing.LAST_RESORT
        return slight and not failed_later and (progress > 0 or self._log.lines - event.line > _LINES_WITHIN_REACH)


def _went_on(aside: Event, progress: int) -> bool:
    """Whether a little training after a log's last error shows that the job lived through it."""
    if is_about_one_file(aside) or is_notice(aside.text):
        return progress > 1
    # Training on both sides of a handler's traceback is no late output.
    own_handler = any(users_frame(link.frames[:1]) for link in aside.chain)
    return own_handler and aside.moment.progress > 0 and progress >= _SOME_PROGRESS


def _final_success(log: Log, grave: list[Event]) -> Moment | None:
    """The report of success that ends the log. A batch script prints one even straight after a crash."""
    success = log.last_success
    if success is None or log.progress - success.progress > _PROGRESS_AFTER_SUCCESS:
        return None
    deaths = (event for event in grave if event.fate == "fatal" or (event.echo and not event.is_exception))
    return None if any(success.progress - death.moment.progress < _SOME_PROGRESS for death in deaths) else success


def _progress_between(event: Event, later: Event | None) -> int:
    return later.moment.progress - event.moment.progress if later else 0
