"""Check every checkpoint under a folder."""

import os
from collections.abc import Callable, Iterator

from torchward.formats.checking import verify_entry
from torchward.formats.discovery.names import natural_key
from torchward.formats.discovery.tree import FolderTree
from torchward.formats.result import CheckResult, unknown
from torchward.formats.source import ReadPass
from torchward.storage import locations
from torchward.storage.locations import Entry


def check_under(top: Entry, progress: Callable[[int, int | None], None] | None) -> list[CheckResult]:
    """Verify each checkpoint in turn. One that cannot be read gets the verdict `unknown`, and the rest are checked."""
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
