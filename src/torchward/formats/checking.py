"""Checking one checkpoint, or all that lie under a path."""

import os
from collections.abc import Callable

from torchward.formats.discovery.in_progress import once_settled
from torchward.formats.files import is_dangling, verify_path
from torchward.formats.result import CheckResult
from torchward.formats.source import Meter
from torchward.storage import locations
from torchward.storage.locations import Entry


def check(path: str | os.PathLike[str], progress: Callable[[int, int | None], None] | None = None) -> list[CheckResult]:
    """Verify a file, a checkpoint folder, or every checkpoint under a folder. `path` may be an fsspec URL.

    Files that are no checkpoints are passed over, unless `path` names one. `progress` is called with the bytes done and
    the bytes in all. Raises `OSError` if `path` itself cannot be read.
    """
    top = _entry(os.fspath(path))
    if not top.is_folder:
        return [_verify_file(top.path, Meter(progress, top.size))]
    from torchward.formats.discovery.walk import check_under

    return check_under(top, progress)


def verify(path: str | os.PathLike[str], *, share: tuple[int, int] = (0, 1)) -> CheckResult:
    """The verdict on one checkpoint, a file or a folder. Raises `OSError` if it cannot be read.

    With `share=(rank, ranks)`, only that rank's share of a distributed checkpoint's shards is read.
    """
    entry = _entry(os.fspath(path))
    if not entry.is_folder:
        return _verify_file(entry.path, Meter())
    from torchward.formats.discovery.tree import Tree
    from torchward.formats.discovery.walk import verify_entry

    return verify_entry(Tree(), entry, Meter(), share)


def _verify_file(path: str, meter: Meter) -> CheckResult:
    return once_settled(path, lambda: verify_path(path, meter))


def _entry(path: str) -> Entry:
    return Entry(path, False, 0, 0) if is_dangling(path) else locations.entry(path)
