"""What is known about one failure, from a log or from the machine."""

from dataclasses import dataclass, replace
from typing import Literal

from torchward.findings.patterns import lazy_compile
from torchward.findings.text import shell_path

Platform = Literal["docker", "compose", "kubernetes", "slurm", "lsf", "colab", "kaggle", "notebook", "windows", "macos"]

_IN_A_CHECKPOINT = lazy_compile(
    r"(?:.*[/\\])?(?:checkpoint|global_step|step|iter)[-_]?\d+(?=[/\\])|.+(?=[/\\](?:\w+\.distcp|\.metadata)$)"
)


@dataclass(frozen=True)
class Situation:
    """The facts that a cause uses to write its fixes. Every field is optional."""

    platforms: frozenset[Platform] = frozenset()
    path: str | None = None  # The file that failed. The path of a folder ends with a slash.
    mount: str | None = None
    needed: int | None = None  # How much of the resource is needed, in its own unit: bytes, inodes or descriptors.
    available: int | None = None  # How much of it there is.
    message: str = ""  # The text of the error.
    hard_limit_too_low: bool = False  # Whether raising the soft limit to the hard limit would not be enough.
    offer_upgrade: bool = True  # False if the caller gives its own command for upgrading the package.

    def on(self, *platforms: Platform) -> bool:
        """Return whether the job runs on any of `platforms`."""
        return not self.platforms.isdisjoint(platforms)

    def quoted(self, path: str) -> str:
        """Quote `path` for this platform's shell, which is PowerShell on Windows."""
        if self.on("windows"):
            return "'" + "".join(char * 2 if char in "'\u2018\u2019\u201a\u201b" else char for char in path) + "'"
        return shell_path(path)

    @property
    def file(self) -> str:
        """The path, quoted, or a placeholder."""
        return self.quoted(self.path) if self.path else "FILE"

    @property
    def folder(self) -> str:
        """The folder that holds the path, quoted."""
        path = self.path or ""
        cut = max(path.rfind("/"), path.rfind("\\") if self.on("windows") else -1)
        return self.quoted(path[: max(cut, 1)] if cut >= 0 else ".")

    @property
    def checkpoints(self) -> str:
        """The folder that holds the path's checkpoint and its siblings, or a placeholder if no path is known."""
        if inside := _IN_A_CHECKPOINT.match(self.path or ""):
            return replace(self, path=inside[0]).folder
        return self.folder if self.path else "FOLDER"

    @property
    def disk(self) -> str:
        """A path on the file system in question, quoted."""
        return self.quoted(self.mount) if self.mount else self.folder
