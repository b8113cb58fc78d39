"""Read a log as it comes, in bounded memory."""

import webencodings

from torchward.causes import Platform
from torchward.diagnosis.assembly import Assembler
from torchward.diagnosis.conclusions import Diagnosis, OrdinaryError, diagnose
from torchward.diagnosis.events import Log
from torchward.diagnosis.frames import Frame
from torchward.diagnosis.skimming import Skimmer

__all__ = ["Diagnosis", "Frame", "Log", "LogReader", "OrdinaryError", "diagnose"]


class LogReader:
    """One log, named `source` in the evidence. `platforms` are those that the job is known to run on."""

    def __init__(self, source: str, platforms: frozenset[Platform] = frozenset()) -> None:
        self._platforms = platforms
        self._decoder = webencodings.IncrementalDecoder("utf-8")
        self._assembler = Assembler(source)
        self._skimmer = Skimmer(self._assembler)

    def feed(self, data: bytes) -> None:
        self._skimmer.feed(self._decoder.decode(data).encode())

    def close(self) -> Log:
        """The log's events, to `diagnose` with those of the job's other logs."""
        self._skimmer.feed(self._decoder.decode(b"", final=True).encode())
        self._skimmer.finish()
        return self._assembler.finish(self._skimmer.lines, self._skimmer.complete)

    def finish(self) -> Diagnosis:
        return diagnose([self.close()], self._platforms)
