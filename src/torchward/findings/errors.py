"""The exceptions that the library raises."""

from collections.abc import Iterable

from torchward.findings.finding import Finding
from torchward.findings.text import as_text


class SaveError(OSError):
    """A save failed. It is an `OSError`, and its message includes the diagnosis.

    Attributes:
        errno: The error number from the operating system.
        filename: The path that was passed to the save.
        findings: The cause and its fixes. Empty if the errno is not a failure of the machine.

    Example:
        >>> try:
        ...     torchward.save(state, "ckpt/last.pt")
        ... except torchward.SaveError as error:
        ...     if error.errno == errno.ENOSPC:
        ...         torchward.save(state, "/scratch/last.pt")
    """

    __module__ = "torchward"

    findings: tuple[Finding, ...] = ()

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *map(as_text, self.findings)])


class DamagedCheckpoint(RuntimeError):
    """A checkpoint failed verification. It is a `RuntimeError`, like torch's own error for a broken archive.

    Args:
        message: What could not be loaded.
        findings: The damage and what to do about it. They are kept in the `findings` attribute.

    Example:
        >>> try:
        ...     state = torchward.load("ckpt/last.pt")
        ... except torchward.DamagedCheckpoint as error:
        ...     print(error.findings[0].cause)
        checkpoint-truncated
    """

    __module__ = "torchward"

    def __init__(self, message: str, findings: Iterable[Finding] = ()) -> None:
        super().__init__(message)
        self.findings = list(findings)

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *map(as_text, self.findings)])
