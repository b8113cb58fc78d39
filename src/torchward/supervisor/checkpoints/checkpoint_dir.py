"""`--checkpoint-dir`: leaving the folder so that the script's own search finds a good checkpoint."""

from contextlib import suppress

from torchward import formats
from torchward.findings.text import shell_path
from torchward.storage import folders
from torchward.storage.locations import entry, is_url
from torchward.storage.quarantine import set_aside
from torchward.supervisor.context import RunContext
from torchward.supervisor.options import CannotStart


class CheckpointFolder:
    def __init__(self, path: str, context: RunContext) -> None:
        self._path, self._context, self._console = path, context, context.console
        self._began_empty: bool | None = None

    def prepare(self) -> object:
        """Set aside the damaged checkpoints that are newer than the newest good one, and return `newest_good`.

        Raises `CannotStart` if there are some and none is good.
        """
        if any(found.passed_over for _, found in self._context.searches.values()):
            self._context.searches.clear()  # Nothing is moved, or left, on an old verdict.
        if (found := self._search()) is None:
            return None
        if self._began_empty is None:
            self._began_empty = found.good is None and not found.passed_over
        bad = [result for result in found.passed_over if result.is_bad]
        for result in found.also_damaged:
            self._console.say_once(f"warning: {result.path} {result.summary}")
        if found.only_damaged and not self._began_empty:
            if any(result.verdict == "unknown" for result in found.passed_over):
                self._console.say(f"{bad[0].path} is damaged, but stays: no other checkpoint there can be verified")
                return None
            raise CannotStart(
                f"not starting: no checkpoint in {self._path} is good. Repair one, or move them away to start over.",
                findings=[finding for result in bad for finding in result.findings],
            )
        for result in bad:
            self._set_aside(result)
        resume = self._context.resume
        if bad and found.good is not None and not (resume and resume.newest()):  # `run` itself loads nothing from here.
            self._console.say(f"if the script resumes from {self._path}, it will now find {found.good.path}")
        return _identity(found)

    def newest_good(self) -> object:
        """A value that changes when there is a new good checkpoint, also under an old name."""
        return _identity(self._search())

    def _search(self) -> formats.Search | None:
        with self._console.optional("--checkpoint-dir"):
            return self._context.search(self._path)
        return None

    def _set_aside(self, result: formats.CheckResult) -> None:
        remote = is_url(self._path)
        try:
            moved = folders.set_aside(result.path) if remote else set_aside(result.path, out_of=self._path)
        except FileNotFoundError:  # The `run` on another node of the same job was first.
            return
        except OSError as error:
            self._console.say(f"{result.path} is damaged, and could not be set aside: {error.strerror}")
            return
        self._context.record.note("set-aside", path=result.path, to=moved)
        self._console.say(f"set aside {result.path}: it {result.summary}")
        undo = f"move {moved} back" if remote else f"mv {shell_path(moved)} {shell_path(result.path)}"
        self._console.say(f"to undo that: {undo}")


def _identity(found: formats.Search | None) -> object:
    with suppress(OSError):
        return found and found.good and entry(found.good.path)
    return None
