"""Finding the newest checkpoint that verifies."""

import errno
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torchward.findings import DamagedCheckpoint, printable
from torchward.formats.discovery.names import is_checkpoint_folder_name, leads_to_checkpoints
from torchward.formats.discovery.order import by_newest
from torchward.formats.discovery.tree import Tree
from torchward.formats.discovery.walk import has_vanished, verify_entry
from torchward.formats.folders.layouts import TRAINING_ARGS
from torchward.formats.result import CheckResult
from torchward.formats.source import Meter
from torchward.storage import locations
from torchward.storage.locations import Entry

MAX_GLOB_DEPTH = 8

_LONGEST_WAY = 5  # lightning_logs/version_0/checkpoints/epoch=3-val/loss=0.2-val/


@dataclass(frozen=True)
class Search:
    """`passed_over` are the checkpoints newer than `good`, or all of them if none is good, newest first."""

    good: CheckResult | None
    passed_over: tuple[CheckResult, ...]

    @property
    def only_damaged(self) -> bool:
        """Whether starting afresh would throw work away: none is good, and at least one is known to be bad."""
        return self.good is None and any(result.is_bad for result in self.passed_over)


def newest_first(folder: str | os.PathLike[str], glob: str | None = None) -> list[Entry]:
    """The checkpoints in `folder`, unverified. Empty if it is not there yet."""
    return _newest_first(Tree(), os.fspath(folder), glob)


def search(
    folder: str | os.PathLike[str],
    glob: str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    *,
    or_itself: bool = False,
) -> Search:
    """Verify from the newest on, up to the first good one. Raises `OSError` if one cannot be read: it may be good.

    With `or_itself`, a folder that holds no checkpoint, but is one, is the only candidate.
    """
    tree, meter, folder = Tree(), Meter(progress), os.fspath(folder)
    if not folder:  # As from a variable that is not set. To find nothing there would start the job over.
        raise OSError(errno.EINVAL, "The folder's name is empty. For the working folder, give '.'")
    entries = _newest_first(tree, folder, glob)
    if or_itself and not entries and glob is None:
        with suppress(FileNotFoundError):
            entries = [locations.entry(folder)] if tree.is_resumable(folder) else []
    passed_over: list[CheckResult] = []
    for entry in entries:
        try:
            result = verify_entry(tree, entry, meter)
        except OSError as error:
            if has_vanished(entry.path, error):
                continue
            raise
        if result.verdict == "ok":
            return Search(result, tuple(passed_over))
        passed_over.append(result)
    return Search(None, tuple(passed_over))


def latest(folder: str | os.PathLike[str], glob: str | None = None) -> str | None:
    """The path of the newest checkpoint in `folder` that verifies, or None if there is none yet.

    Newer ones that were passed over are logged as warnings. Raises `DamagedCheckpoint` if there are only damaged ones,
    so that a job never starts over in silence.
    """
    found = search(folder, glob, or_itself=True)
    if found.only_damaged:
        findings = [finding for result in found.passed_over for finding in result.findings]
        raise DamagedCheckpoint(f"No checkpoint in {printable(os.fspath(folder))} is fit to resume from.", findings)
    for result in found.passed_over:
        logging.getLogger("torchward").warning(
            "torchward: passed over %s", printable(f"{result.path}: it {result.summary}")
        )
    return found.good.path if found.good else None


def _newest_first(tree: Tree, folder: str, glob: str | None) -> list[Entry]:
    try:
        tree.entries(folder)
    except FileNotFoundError:
        return []
    if glob is not None and "/" in glob.rstrip("/"):
        matches = {
            entry.path: entry
            for entry in _matches(tree, folder, [part for part in glob.split("/") if part not in ("", ".")])
        }
        return by_newest([entry for entry in matches.values() if _is_candidate(tree, entry)])
    return by_newest(_candidates(tree, folder, (glob or "*").rstrip("/")))


def _candidates(tree: Tree, folder: str, pattern: str, depth: int = 0) -> list[Entry]:
    found = []
    is_numbered_itself = tree.layout(folder) in ("numbered", "unstarted")
    for entry in tree.visible(folder) if is_numbered_itself else tree.outsiders(folder):
        if fnmatchcase(entry.name, pattern) and _is_candidate(tree, entry):
            found.append(entry)
        elif entry.is_folder and depth < _LONGEST_WAY and leads_to_checkpoints(entry.name):
            found += _candidates(tree, entry.path, pattern, depth + 1)
    if not found and tree.layout(folder) == "model" and TRAINING_ARGS not in tree.names(folder):
        # A script's own `model.safetensors`, saved over and over beside its `config.json`.
        members = tree.members(folder)
        return [entry for entry in members if len(members) == 1 and fnmatchcase(entry.name, pattern)]
    return found


def _is_candidate(tree: Tree, entry: Entry) -> bool:
    if entry.is_folder and locations.is_url(entry.path) and is_checkpoint_folder_name(entry.name):
        return True  # Listing each would be a request for every checkpoint ever saved.
    return entry.name != TRAINING_ARGS and tree.is_checkpoint(entry)


def _matches(tree: Tree, folder: str, parts: list[str], depth: int = 0) -> Iterator[Entry]:
    if not parts or depth > MAX_GLOB_DEPTH:
        return
    first, *rest = parts
    if first == "**":
        yield from _matches(tree, folder, rest or ["*"], depth)
    for entry in tree.visible(folder):
        if first != "**" and not fnmatchcase(entry.name, first):
            continue
        if first != "**" and not rest:
            yield entry
        elif entry.is_folder:
            yield from _matches(tree, entry.path, parts if first == "**" else rest, depth + 1)
