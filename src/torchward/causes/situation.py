"""What is known of one failure, from a log or from the machine: all that a cause needs to word its fixes."""

import re
from dataclasses import dataclass, replace
from typing import Literal

from torchward.findings.text import shell_path

Platform = Literal["docker", "compose", "kubernetes", "slurm", "lsf", "colab", "kaggle", "notebook", "windows", "macos"]

_IN_A_CHECKPOINT = re.compile(
    r"(?:.*[/\\])?(?:checkpoint|global_step|step|iter)[-_]?\d+(?=[/\\])|.+(?=[/\\](?:\w+\.distcp|\.metadata)$)"
)


@dataclass(frozen=True)
class Situation:
    """Every field is optional. `needed` and `available` are in the resource's own unit: bytes, inodes, descriptors.

    `path` is the file that failed (a folder to write in ends with a slash), and `message` the error's own text.
    """

    platforms: frozenset[Platform] = frozenset()
    path: str | None = None
    mount: str | None = None
    needed: int | None = None
    available: int | None = None
    message: str = ""

    def on(self, *platforms: Platform) -> bool:
        return not self.platforms.isdisjoint(platforms)

    def quoted(self, path: str) -> str:
        """`path` as one word for this platform's shell: PowerShell on Windows."""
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
