"""Check one checkpoint, or every checkpoint under a folder."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from torchward.findings.text import natural_key
from torchward.formats.discovery.in_progress import verify_when_settled
from torchward.formats.discovery.names import stated_progress
from torchward.formats.files.verify import is_dangling, verify_path
from torchward.formats.result import CheckResult, unknown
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
    return _check_under(top, progress)


def verify(path: str | os.PathLike[str], *, share: tuple[int, int] = (0, 1)) -> CheckResult:
    """Return the verdict on one checkpoint, a file or a folder. Raises `OSError` if it cannot be read.

    With `share=(rank, ranks)`, only that rank's share of a distributed checkpoint's shards is read.
    """
    return verify_entry(_entry(os.fspath(path)), ReadPass(), share=share)


def verify_entry(
    entry: Entry, read_pass: ReadPass, tree: FolderTree | None = None, share: tuple[int, int] = (0, 1)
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


def _check_under(top: Entry, progress: Callable[[int, int | None], None] | None) -> list[CheckResult]:
    """Verify each checkpoint in turn. One that cannot be read gets the verdict `unknown`, and the rest are checked."""
    from torchward.formats.discovery.tree import FolderTree

    tree = FolderTree()
    found = list(_walk(tree, top))
    sizes = [tree.size_and_time(entry)[0] if isinstance(entry, Entry) else 0 for entry in found]
    read_pass, done = ReadPass(progress, sum(sizes)), 0
    results = []
    for entry, size in zip(found, sizes, strict=True):
        try:
            results.append(verify_entry(entry, read_pass, tree) if isinstance(entry, Entry) else entry)
        except OSError as error:
            if entry is top:
                raise
            results += _unreadable(entry.path, error)
        done += size
        read_pass.advance(done - read_pass.done)  # A format without checksums is not read in full.
    return results


def has_vanished(path: str, error: OSError) -> bool:
    """Whether `path` was deleted after it was listed, as when a running job prunes its old checkpoints."""
    return isinstance(error, FileNotFoundError) and not locations.is_url(path) and not os.path.lexists(path)


def _unreadable(path: str, error: OSError) -> list[CheckResult]:
    return [] if has_vanished(path, error) else [unknown(path, f"cannot be read: {error.strerror or error}")]


def _walk(tree: FolderTree, top: Entry) -> Iterator[Entry | CheckResult]:
    """Yield the checkpoints in and under a folder, and a result for each subfolder that cannot be listed."""
    pending: list[tuple[Entry, str | None]] = [(top, None)]
    seen = set()
    while pending:
        entry, real_parent = pending.pop()
        try:
            if entry.is_folder and (real_path := _real_path(entry, real_parent)) not in seen:
                seen.add(real_path)
                children = sorted(tree.non_members(entry.path), key=lambda child: natural_key(child.name), reverse=True)
                pending += [(child, real_path) for child in children]
            if tree.is_worth_checking(entry):
                yield entry
        except OSError as error:
            if entry is top:
                raise
            yield from _unreadable(entry.path, error)


def _real_path(folder: Entry, real_parent: str | None) -> str:
    """Resolve only links, since `realpath` makes a system call for every level of a path."""
    if locations.is_url(folder.path):
        return folder.path
    if real_parent is None or os.path.islink(folder.path):
        return os.path.realpath(folder.path)
    return os.path.join(real_parent, folder.name)
