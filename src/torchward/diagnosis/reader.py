"""Run the stages of a diagnosis. Other packages import what they need from here."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import IO, TYPE_CHECKING

import webencodings

from torchward import causes
from torchward.causes import Platform, Situation
from torchward.diagnosis.events import Log
from torchward.diagnosis.match.classify import classify, is_notable
from torchward.diagnosis.parse.parser import LogParser
from torchward.diagnosis.rank.ranker import rank
from torchward.diagnosis.read.files import is_dump, rank_in_path, read_chunks
from torchward.diagnosis.read.skimmer import Skimmer
from torchward.diagnosis.report import Diagnosis, to_diagnosis
from torchward.findings import Finding

if TYPE_CHECKING:
    from torchward.diagnosis.rank.observations import RunObservations

__all__ = ["Diagnosis", "Log", "LogReader", "diagnose", "read_log", "with_confirmed", "with_inspection"]


class LogReader:
    """Reads one log as it arrives, in bounded memory. `source` is the log's name in the evidence."""

    def __init__(self, source: str, platforms: frozenset[Platform] = frozenset()) -> None:
        self._platforms = platforms
        self._decoder = webencodings.IncrementalDecoder("utf-8")
        self._parser = LogParser(source, classify)
        self._skimmer = Skimmer(self._parser, self._is_notable)

    def _is_notable(self, raw: str) -> bool:
        """A line that only shows the platform is not parsed, since a log may repeat it a million times."""
        self._parser.note_platforms(raw)
        return is_notable(raw)

    def feed(self, data: bytes) -> None:
        self._skimmer.feed(self._decoder.decode(data).encode())

    def close(self) -> Log:
        """Return the parsed log, to pass to `diagnose` along with the job's other logs."""
        self._skimmer.feed(self._decoder.decode(b"", final=True).encode())
        self._skimmer.finish()
        return self._parser.finish(self._skimmer.lines, self._skimmer.complete)

    def finish(self, *, live: bool = False) -> Diagnosis:
        """Return the diagnosis of this log alone. `live` means that the failure is this process's own."""
        return diagnose([self.close()], self._platforms, live=live)


def read_log(stream: IO[bytes], name: str, on_read: Callable[[int], None] = lambda size: None) -> Log:
    """Read a log or a flight-recorder dump. Lines without a rank get the one in its name. Raises NotALogError."""
    reader = LogReader(name)
    chunks = read_chunks(stream, name)
    for index, chunk in enumerate(chunks):
        if not index and is_dump(chunk):
            from torchward.diagnosis.ranks.dumps import read_dump

            return reader.close()._replace(dump=read_dump(chunk, chunks, name))
        reader.feed(chunk)
        on_read(len(chunk))
    log, file_rank = reader.close(), rank_in_path(name)
    for event in log.events:
        event.rank = file_rank if event.rank is None else event.rank
    return log


def diagnose(
    logs: Sequence[Log],
    platforms: frozenset[Platform] = frozenset(),
    observed: "RunObservations | None" = None,
    *,
    live: bool = False,
) -> Diagnosis:
    """Diagnose one job from its logs and, under `run`, from what was observed. The logs can add to `platforms`."""
    platforms = platforms.union(*(log.platforms for log in logs))
    diagnosis = to_diagnosis(
        rank(logs, platforms, observed),
        platforms,
        complete=all(log.complete for log in logs),
        live=live or observed is not None,
    )
    dumps = [log.dump for log in logs if log.dump]
    if dumps or (observed and observed.verdict):
        from torchward.diagnosis.ranks.verdict import judge, with_verdict

        return with_verdict(diagnosis, observed.verdict if observed else judge(dumps, Situation(platforms)))
    return diagnosis


def with_inspection(
    diagnosis: Diagnosis, fact: str, cause: str | None = None, situation: Situation | None = None
) -> Diagnosis:
    """Add a fact about the machine's present state to the first finding.

    If the fact points to a `cause` that the log left open, that becomes the answer. It never overrules the log.
    """
    first, *others = diagnosis.findings
    candidates = {finding.cause for finding in diagnosis.findings if finding.severity == "error"}
    if cause is None or not (cause in candidates or first.cause in causes.get(cause).looks_like):
        return replace(diagnosis, findings=(replace(first, details=(*first.details, fact)), *others))
    summary, situation = causes.get(cause).summary, situation or diagnosis.situation
    return with_confirmed(
        diagnosis, causes.finding(cause, summary, situation=situation, details=[fact], evidence=first.evidence)
    )


def with_confirmed(diagnosis: Diagnosis, finding: Finding) -> Diagnosis:
    """Replace all the candidates with a finding that an inspection has confirmed."""
    return replace(diagnosis, findings=(finding, *(f for f in diagnosis.findings if f.severity == "warning")))
