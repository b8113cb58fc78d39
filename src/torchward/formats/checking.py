"""Checking one checkpoint, or all that lie under a path."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace

from torchward.formats.files import Advance, is_dangling, verify_path
from torchward.formats.folders import verify_folder
from torchward.formats.names import natural_key
from torchward.formats.result import CheckResult, in_progress, unreadable
from torchward.formats.settling import once_settled
from torchward.formats.tree import Tree
from torchward.storage import locations
from torchward.storage.folders import UNFINISHED
from torchward.storage.locations import Entry

Progress = Callable[[int, int], None]


def check(path: str | os.PathLike[str], progress: Progress | None = None) -> list[CheckResult]:
    """Verify a file, a checkpoint folder, or every checkpoint under a folder. `path` may be an fsspec URL.

    Files that are no checkpoints are passed over, unless `path` names one. `progress` is called with the bytes done and
    the bytes in all. Raises `OSError` if `path` itself cannot be read.
    """
    tree, top = Tree(), _entry(os.fspath(path))
    found = list(_walk(tree, top)) if top.is_folder else [top]
    sizes = [_size(tree, entry) if progress and isinstance(entry, Entry) else 0 for entry in found]
    total, done, goal = sum(sizes), 0, 0

    def advance(count: int) -> None:
        nonlocal done
        done = min(done + count, goal)
        if progress is not None:
            progress(done, total)

    results = []
    for entry, size in zip(found, sizes, strict=True):
        goal += size
        try:
            results.append(verify_entry(tree, entry, advance) if isinstance(entry, Entry) else entry)
        except OSError as error:
            if entry is top:
                raise
            if not has_vanished(entry.path, error):
                results.append(unreadable(entry.path, error))
        advance(size)
    return results


def verify(path: str | os.PathLike[str], *, share: tuple[int, int] = (0, 1)) -> CheckResult:
    """The verdict on one checkpoint, a file or a folder. Raises `OSError` if it cannot be read.

    With `share=(rank, ranks)`, only that rank's share of a distributed checkpoint's shards is read.
    """
    return verify_entry(Tree(), _entry(os.fspath(path)), lambda count: None, share)


def verify_entry(tree: Tree, entry: Entry, advance: Advance, share: tuple[int, int] = (0, 1)) -> CheckResult:
    path = entry.path

    def attempt() -> CheckResult:
        if not entry.is_folder:
            return verify_path(path, advance)
        tree.forget(path)
        if UNFINISHED in tree.names(path):
            return replace(in_progress(path, "folder"), summary="is still being written, or its writer was killed")
        return verify_folder(tree, path, advance, share)

    return attempt() if locations.is_url(path) else once_settled(path, attempt)


def has_vanished(path: str, error: OSError) -> bool:
    """A job that is running prunes its old checkpoints."""
    return isinstance(error, FileNotFoundError) and not locations.is_url(path) and not os.path.lexists(path)


def _entry(path: str) -> Entry:
    return Entry(path, False, 0, 0) if is_dangling(path) else locations.entry(path)


def _walk(tree: Tree, top: Entry) -> Iterator[Entry | CheckResult]:
    """The checkpoints in and under a folder, and a result for each subfolder that cannot be listed."""
    pending, seen = [top], set()
    while pending:
        entry = pending.pop()
        try:
            if entry.is_folder:
                place = entry.path if locations.is_url(entry.path) else os.path.realpath(entry.path)
                if place not in seen:
                    seen.add(place)
                    pending += sorted(tree.outsiders(entry.path), key=lambda e: natural_key(e.name), reverse=True)
            if tree.is_checkpoint(entry):
                yield entry
        except OSError as error:
            if entry is top:
                raise
            if not has_vanished(entry.path, error):
                yield unreadable(entry.path, error)


def _size(tree: Tree, entry: Entry) -> int:
    if not entry.is_folder:
        return entry.size
    try:
        apart = {outsider.path for outsider in tree.outsiders(entry.path)}
        own = [part for part in tree.entries(entry.path) if part.path not in apart]
        return sum(sum(file.size for file in tree.files_below(p.path)) if p.is_folder else p.size for p in own)
    except OSError:
        return 0
