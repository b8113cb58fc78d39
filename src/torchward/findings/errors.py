"""The exceptions that the library raises."""

from collections.abc import Iterable

from torchward.findings.finding import Finding
from torchward.findings.text import as_text


class SaveError(OSError):
    """A checkpoint was not saved. `errno` is the system's own, and `filename` the path that was asked for."""

    __module__ = "torchward"

    findings: tuple[Finding, ...] = ()

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *map(as_text, self.findings)])


class DamagedCheckpoint(RuntimeError):
    """A checkpoint failed verification. Like torch's own error for a broken archive, it is a `RuntimeError`."""

    __module__ = "torchward"

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *map(as_text, self.findings)])
