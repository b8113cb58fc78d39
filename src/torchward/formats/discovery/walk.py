"""Checking every checkpoint under a folder."""

import os
from collections.abc import Callable, Iterator

from torchward.formats.discovery.in_progress import once_settled
from torchward.formats.discovery.names import natural_key
from torchward.formats.discovery.tree import Tree
from torchward.formats.files import verify_path
from torchward.formats.folders.verify import verify_folder
from torchward.formats.result import CheckResult, unknown
from torchward.formats.source import Meter
from torchward.storage import locations
from torchward.storage.locations import Entry


def check_under(top: Entry, progress: Callable[[int, int | None], None] | None) -> list[CheckResult]:
    """What cannot be read gets the verdict `unknown`, and the rest is still checked."""
    tree = Tree()
    found = list(_walk(tree, top))
    sizes = [_size(tree, entry) if isinstance(entry, Entry) else 0 for entry in found]
    meter, done = Meter(progress, sum(sizes)), 0
    results = []
    for entry, size in zip(found, sizes, strict=True):
        try:
            results.append(verify_entry(tree, entry, meter) if isinstance(entry, Entry) else entry)
        except OSError as error:
            if entry is top:
                raise
            results += _unreadable(entry.path, error)
        done += size
        meter.advance(done - meter.done)  # A format without checksums is not read in full.
    return results


def verify_entry(tree: Tree, entry: Entry, meter: Meter, share: tuple[int, int] = (0, 1)) -> CheckResult:
    def verify() -> CheckResult:
        if not entry.is_folder:
            return verify_path(entry.path, meter)
        tree.forget(entry.path)
        return verify_folder(tree, entry.path, meter, share)

    return once_settled(entry.path, verify)


def has_vanished(path: str, error: OSError) -> bool:
    """A job that is running prunes its old checkpoints."""
    return isinstance(error, FileNotFoundError) and not locations.is_url(path) and not os.path.lexists(path)


def _unreadable(path: str, error: OSError) -> list[CheckResult]:
    return [] if has_vanished(path, error) else [unknown(path, f"cannot be read: {error.strerror or error}")]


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
            yield from _unreadable(entry.path, error)


def _size(tree: Tree, entry: Entry) -> int:
    if not entry.is_folder:
        return entry.size
    try:
        apart = {outsider.path for outsider in tree.outsiders(entry.path)}
        own = [part for part in tree.entries(entry.path) if part.path not in apart]
        return sum(sum(file.size for file in tree.files_below(p.path)) if p.is_folder else p.size for p in own)
    except OSError:
        return 0
