"""Decide which of the errors in a log the job survived."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torchward.causes import Trait
from torchward.causes.signs import LOSS_STAYS_NAN, Priority
from torchward.diagnosis.events import FailureEvent, Log, LogPosition
from torchward.diagnosis.parse.frames import user_frame
from torchward.diagnosis.parse.line_kinds import is_survivable_notice
from torchward.diagnosis.rank.causality import fell_back, is_skipped_file, is_unrelated, led_to
from torchward.findings.patterns import lazy_compile

_SOME_PROGRESS = 3
_MUCH_PROGRESS = 10
_PROGRESS_AFTER_SUCCESS = 50
_NEARBY_LINES = 40
_LINES_PER_FRAME = 3
_GAVE_UP = lazy_compile(r"(?i)fail|could ?n.t|unable|\babove\b")


def with_survival(log: Log) -> Iterator[tuple[FailureEvent, bool]]:
    """Yield each event, and whether the job continued after it."""
    handled, events = _split_fallbacks(log.events)
    yield from ((event, True) for event in handled)
    ending = _LogEnding(log, [_merged_with_chain(event) for event in events])
    yield from ((event, ending.survived(event)) for event in ending.events)


def _split_fallbacks(events: Sequence[FailureEvent]) -> tuple[list[FailureEvent], list[FailureEvent]]:
    """Separate the failed loads that an `except` block got past from the other events.

    If that block later fails, Python prints the failed load as part of the same chain, though it is not the cause.
    """
    by_chain: dict[int, list[FailureEvent]] = {}
    for event in events:
        if len(event.chain) > 1:
            by_chain.setdefault(id(event.chain), []).append(event)
    handled: list[FailureEvent] = []
    shortened: dict[FailureEvent, FailureEvent | None] = {}
    for links in by_chain.values():
        start = 0
        for index, link in enumerate(links):
            earlier = [event for event in links[start:index] if event.cause]
            if link.is_exception and earlier and all(fell_back(event, link) for event in earlier):
                start = index
        if start:
            chain = [link for link in links[0].chain if link.position >= links[start].position]
            handled += links[:start]
            shortened |= dict.fromkeys(links[:start]) | {link: replace(link, chain=chain) for link in links[start:]}
    return handled, [kept for event in events if (kept := shortened.get(event, event))]


def _merged_with_chain(event: FailureEvent) -> FailureEvent:
    """A chain is one failure. Its exceptions share an impact and a rank, and those without a cause are secondary."""
    chain = event.chain
    if len(chain) < 2:
        return event
    impact = "fatal" if any(link.impact == "fatal" for link in chain) else chain[-1].impact
    explained = any(link.cause and not link.has(Trait.LOST_PEER) for link in chain)
    return replace(
        event,
        impact="minor" if "minor" in (chain[0].impact, chain[-1].impact) and impact != "fatal" else impact,
        rank=next((link.rank for link in (event, *chain) if link.rank is not None), None),
        is_secondary=event.is_secondary or (explained and not event.cause and not event.is_interrupt),
    )


class _LogEnding:
    """The last failures of a log. Each earlier event is judged by what happened between it and them."""

    def __init__(self, log: Log, events: list[FailureEvent]) -> None:
        self.events, self._log = events, log
        serious = [event for event in reversed(events) if event.impact != "minor"]
        own = [e for e in serious if e.is_bug or (e.cause and not e.has(Trait.LOST_PEER | Trait.RANK_TIMEOUT))]
        self._last = next(iter(serious), None)
        self._last_own = next(iter(own), None)
        self._last_uncaught = next((event for event in own if event.impact != "caught"), None)
        self._last_ending = next((e for e in own if e.impact == "fatal" or (e.impact == "unknown" and e.frames)), None)
        self._last_fatal = next((event for event in serious if event.impact == "fatal"), None)
        self._last_fatal_bug = next((event for event in serious if event.impact == "fatal" and event.is_bug), None)
        self._success = _final_success(log, serious)

    def survived(self, event: FailureEvent) -> bool:
        log, ending, bug = self._log, self._last_ending, self._last_fatal_bug
        progress = log.progress - event.position.progress
        failed_later = self._last is not None and self._last.position > event.position
        succeeded = self._success is not None and self._success.order >= event.position.order
        if event.recovered and (event.impact in ("caught", "minor") or not event.frames or progress >= _SOME_PROGRESS):
            return True
        if event.has(Trait.SETUP) and event.is_handled and self._did_without(event, progress):
            return True
        if event.impact == "minor":
            stalled = log.progress < _SOME_PROGRESS and log.lines - event.line <= _NEARBY_LINES
            return progress > 0 or succeeded or not (failed_later or (stalled and self._success is None))
        if _progress_between(event, self._last_uncaught) >= _SOME_PROGRESS:
            return True
        if ending and ending.position > event.position and not (event.chain and event.chain is ending.chain):
            if event.is_handled and is_unrelated(event, ending):
                return True
            # A handler at the top level of a script prints a traceback that looks fatal.
            if event.rank == ending.rank and (event.recovered or fell_back(event, ending)):
                return True
        if event.impact == "fatal":
            # Standard output is buffered, so any amount of training can appear in the log after the traceback.
            return succeeded and progress >= _SOME_PROGRESS and event.position.progress > 0
        if self._last_fatal and self._last_fatal.position > event.position:
            progress = _progress_between(event, self._last_fatal)
        if progress >= _MUCH_PROGRESS or (
            succeeded and (progress or event.impact == "caught" or not event.is_exception)
        ):
            return True
        if bug and bug.position > event.position:
            lines_between = bug.line - event.line - _LINES_PER_FRAME * len(bug.frames)
            return lines_between > _NEARBY_LINES or _progress_between(event, bug) > 1
        is_last = not failed_later or (self._last is not None and self._last.chain is event.chain)
        if event.is_handled and is_last and _training_continued(event, progress):
            return True
        is_vague = (
            not event.is_exception and event.priority is Priority.LAST_RESORT and LOSS_STAYS_NAN not in event.facts
        )
        return is_vague and not failed_later and (progress > 0 or log.lines - event.line > _NEARBY_LINES)

    def _did_without(self, report: FailureEvent, progress: int) -> bool:
        """Return whether the job got past a fault in its set-up, which it printed and did not die of."""
        later, last = self._last_own, self._last or report
        # An error in a step closes that step's progress bar, which looks like progress. A failed import does not.
        enough = _SOME_PROGRESS if report.frames and not report.text.startswith("ImportError") else 1
        if later is None or later.position <= report.position or later.cause == report.cause:
            ends_there = last.position.progress == report.position.progress and last.is_handled
            return ends_there and not last.is_secondary and progress >= enough
        if report.chain and report.chain is later.chain:
            return False
        if _progress_between(report, later) >= enough and (report.frames or not led_to(report, later)):
            return True
        if later.has(Trait.SETUP) or led_to(report, later):
            return False
        lacks_result = user_frame(report.frames[:1]) and "None" in later.text
        return not (later.is_bug and (lacks_result or _GAVE_UP.search(later.text, 0, 400)))


def _training_continued(handled: FailureEvent, progress: int) -> bool:
    """Return whether a few lines of progress after the log's last error are real, rather than buffered output."""
    if is_skipped_file(handled) or is_survivable_notice(handled.text):
        return progress > 1
    caught_by_user = any(user_frame(link.frames[:1]) for link in handled.chain)
    return caught_by_user and handled.position.progress > 0 and progress >= _SOME_PROGRESS


def _final_success(log: Log, serious: list[FailureEvent]) -> LogPosition | None:
    """Return the success message that ends the log. Ignore one right after a crash, as batch scripts print those."""
    success = log.last_success
    if success is None or log.progress - success.progress > _PROGRESS_AFTER_SUCCESS:
        return None
    deaths = (event for event in serious if event.impact == "fatal" or (event.is_secondary and not event.is_exception))
    return None if any(success.progress - death.position.progress < _SOME_PROGRESS for death in deaths) else success


def _progress_between(event: FailureEvent, later: FailureEvent | None) -> int:
    return later.position.progress - event.position.progress if later else 0
