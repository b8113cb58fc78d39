"""Check one checkpoint, or every checkpoint under a folder."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from torchward.formats.discovery.in_progress import verify_when_settled
from torchward.formats.discovery.names import stated_progress
from torchward.formats.files.verify import is_dangling, verify_path
from torchward.formats.result import CheckResult
from torchward.formats.source import ReadPass
from torchward.storage import locations
from torchward.storage.locations import Entry

if TYPE_CHECKING:
    from torchward.formats.discovery.tree import FolderTree


def check(path: str | os.PathLike[str], progress: Callable[[int, int | None], None] | None = None) -> list[CheckResult]:
    """Verify a file, a checkpoint folder, or every checkpoint under a folder. No code from a pickle is run.

    Args:
        path: A local path or an fsspec URL. In a folder, files that are not checkpoints are skipped.
        progress: Called with the number of bytes done and the total.

    Returns:
        One `CheckResult` for each checkpoint, in natural order of their names.

    Raises:
        OSError: `path` itself cannot be read. Anything unreadable below it gets the verdict `unknown`.

    Example:
        >>> for result in torchward.check("ckpt"):
        ...     print(result.path, result.verdict)
        ckpt/model_10.pt ok
        ckpt/model_20.pt damaged
    """
    top = _entry(os.fspath(path))
    if not top.is_folder:
        return [verify_entry(top, ReadPass(progress, top.size))]
    from torchward.formats.discovery.walk import check_under

    return check_under(top, progress)


def verify(path: str | os.PathLike[str], *, share: tuple[int, int] = (0, 1)) -> CheckResult:
    """Return the verdict on one checkpoint, a file or a folder. Raises `OSError` if it cannot be read.

    With `share=(rank, ranks)`, only that rank's share of a distributed checkpoint's shards is read.
    """
    return verify_entry(_entry(os.fspath(path)), ReadPass(), share=share)


def verify_entry(
    entry: Entry, read_pass: ReadPass, tree: "FolderTree | None" = None, share: tuple[int, int] = (0, 1)
) -> CheckResult:
    """Return the verdict on a listed file or folder, with its step, size and time."""
    if entry.is_folder:
        from torchward.formats.discovery.tree import FolderTree
        from torchward.formats.folders.verify import verify_folder

        folders = tree or FolderTree()
        result = verify_when_settled(entry.path, lambda: verify_folder(folders, entry.path, read_pass, share))
        size, modified = folders.size_and_time(entry)
    else:
        result = verify_when_settled(entry.path, lambda: verify_path(entry.path, read_pass))
        size, modified = entry.size, entry.modified
    in_series = tree is not None and bool(tree.neighbours(entry.path))
    step, epoch = stated_progress(entry.name, result.step, result.epoch, in_series=in_series)
    return replace(result, step=step, epoch=epoch, size=size, modified=modified or None)


def _entry(path: str) -> Entry:
    return Entry(path, False, 0, 0) if is_dangling(path) else locations.entry(path)
