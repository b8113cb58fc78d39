"""Find the newest checkpoint that verifies."""

import errno
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from glob import escape
from itertools import islice

from torchward.findings import DamagedCheckpoint, printable
from torchward.formats.checking import has_vanished, verify_entry
from torchward.formats.discovery import names
from torchward.formats.discovery.order import sort_newest_first
from torchward.formats.discovery.series import NameSeries, choose, group_into_series
from torchward.formats.discovery.tree import FolderTree
from torchward.formats.folders.layouts import TRAINING_ARGS
from torchward.formats.result import CheckResult, listing
from torchward.formats.source import ReadPass
from torchward.storage import locations
from torchward.storage.locations import Entry

MAX_GLOB_DEPTH = 8

_MAX_FRAMEWORK_DEPTH = 5  # lightning_logs/version_0/checkpoints/epoch=3-val/loss=0.2-val/
_MAX_OTHER_SERIES = 20
_MAX_POSSIBLE = 20
# Where nothing is found, the folders below are searched this far for something to tell the user.
_MAX_DEPTH_BELOW = 3
_MAX_FILES_BELOW = 20_000


@dataclass(frozen=True)
class Search:
    """What a search of one folder found. `good` is the checkpoint to resume from."""

    good: CheckResult | None
    passed_over: tuple[CheckResult, ...]  # Those newer than `good` (all of them, if none is good), newest first.
    also_damaged: tuple[CheckResult, ...] = ()  # Bad files that did not stand in the way, such as a cut `best.pt`.
    competing: dict[str, str | None] = field(default_factory=dict)  # Each rival series' glob and newest good path.
    possible: tuple[str, ...] = ()  # If none is good, what may be checkpoints: in other formats, or further down.

    @property
    def only_damaged(self) -> bool:
        """Whether no checkpoint is good, and at least one is known to be damaged or partial."""
        is_unfit = any(result.is_bad or result.verdict == "partial" for result in self.passed_over)
        return is_unfit and self.good is None and not self.competing

    @property
    def doubt(self) -> str | None:
        """A sentence on why no checkpoint was chosen although there may be a good one, or None."""
        if self.competing:
            newest = (f"{glob} (newest: {path or 'none is good'})" for glob, path in self.competing.items())
            return f"several series of checkpoints compete, and their contents do not decide: {listing(newest)}"
        unknown = [result.path for result in self.passed_over if result.verdict == "unknown"]
        if self.good is None and (paths := [*unknown, *self.possible]):
            return f"no checkpoint was chosen, but these may be checkpoints: {listing(paths)}"
        return None


def newest_first(folder: str | os.PathLike[str], glob: str | None = None) -> list[Entry]:
    """Return all that may be checkpoints in `folder`, unverified. The list is empty if there is no such folder yet."""
    return _candidates(FolderTree(), os.fspath(folder), glob)


def search(
    folder: str | os.PathLike[str],
    glob: str | None = None,
    progress: Callable[[int, int | None], None] | None = None,
    *,
    or_itself: bool = False,
) -> Search:
    """Verify from the newest checkpoint back to the first good one.

    With `or_itself`, a folder that is a checkpoint itself and holds no others is the only candidate.
    Raises `OSError` if a checkpoint cannot be read, because it may be good.
    """
    tree, read_pass, folder = FolderTree(), ReadPass(progress), os.fspath(folder)
    if not folder:  # An unset shell variable. To find nothing there would start the job over.
        raise OSError(errno.EINVAL, "The folder's name is empty. For the working folder, give '.'")
    entries = _candidates(tree, folder, glob)
    if or_itself and not entries and glob is None:
        with suppress(FileNotFoundError):
            entries = [locations.entry(folder)] if tree.is_resumable(folder) else []
    all_series = group_into_series(tree, entries)
    groups = choose(all_series, glob)
    tried: dict[str, CheckResult] = {}
    found = [_first_good(tree, group, read_pass, tried) for group in groups]
    passed_over = tuple(result for result in tried.values() if result.verdict != "ok")
    also_damaged = tuple(_other_damage(tree, all_series, tried))
    if not any(found):
        possible = (path for path in _possible(tree, folder, glob) if path not in tried)
        return Search(None, passed_over, also_damaged, possible=tuple(islice(possible, _MAX_POSSIBLE)))
    if len(found) == 1:
        return Search(found[0], passed_over, also_damaged)
    competing = {
        _glob_for(group, groups): good.path if good else None for group, good in zip(groups, found, strict=True)
    }
    return Search(None, passed_over, also_damaged, competing)


def latest(folder: str | os.PathLike[str], glob: str | None = None) -> str | None:
    """Find the newest checkpoint in a folder that verifies. Damaged ones are logged as warnings.

    Args:
        folder: A local path or an fsspec URL. It need not exist yet.
        glob: Consider only names that match this pattern, such as `"model_*.pt"`.

    Returns:
        The checkpoint's path, or `None` if no checkpoint has been finished yet.

    Raises:
        DamagedCheckpoint: There are only damaged checkpoints.
        LookupError: Several series of names compete, or there are only files that may be checkpoints. Give `glob`.
        OSError: A newer checkpoint cannot be read.

    Example:
        >>> if path := torchward.latest("ckpt"):
        ...     model.load_state_dict(torch.load(path)["model"])
    """
    found, name = search(folder, glob, or_itself=True), os.fspath(folder)
    if found.only_damaged:
        findings = [finding for result in found.passed_over for finding in result.findings]
        raise DamagedCheckpoint(f"No checkpoint in {printable(name)} is fit to resume from.", findings)
    if found.doubt:
        raise LookupError(printable(f"In {name}, {found.doubt}. Choose with glob=, or give another folder."))
    for result in (*found.passed_over, *found.also_damaged):
        message = printable(f"{result.path}: it {result.summary}")
        logging.getLogger("torchward").warning("torchward: passed over %s", message)
    return found.good.path if found.good else None


def _first_good(
    tree: FolderTree, entries: list[Entry], read_pass: ReadPass, tried: dict[str, CheckResult]
) -> CheckResult | None:
    """Verify `entries` in turn until one is good. Each result is added to `tried`."""
    for entry in entries:
        try:
            result = tried[entry.path] = verify_entry(entry, read_pass, tree)
        except OSError as error:
            if has_vanished(entry.path, error):
                continue
            raise
        if result.verdict == "ok":
            return result
    return None


def _other_damage(
    tree: FolderTree, all_series: list[NameSeries], tried: dict[str, CheckResult]
) -> Iterator[CheckResult]:
    """Check the structure of the newest file of each series that was not tried."""
    newest = (series.entries[0] for series in all_series if names.holds_by_name(series.name) != "data")
    for entry in islice((entry for entry in newest if entry.path not in tried), _MAX_OTHER_SERIES):
        with suppress(OSError):
            if tree.is_checkpoint(entry) and (result := verify_entry(entry, ReadPass(quick=True), tree)).is_bad:
                yield result


def _possible(tree: FolderTree, folder: str, glob: str | None) -> Iterator[str]:
    """Yield what may be a checkpoint in `folder`, and then the checkpoints in the folders below it."""
    pattern = (glob or "*").rstrip("/")
    if "/" in pattern:
        yield from (entry.path for entry in _matches(tree, folder, pattern) if names.may_be_checkpoint(entry.name))
        return
    pending, files_below = deque([(folder, 0)]), 0
    while pending:
        path, depth = pending.popleft()
        if depth > 1 and files_below > _MAX_FILES_BELOW:
            return
        with suppress(OSError):
            for entry in tree.visible(path):
                files_below += 1
                is_checkpoint = tree.is_checkpoint(entry)
                if entry.is_folder and not is_checkpoint:
                    if depth < _MAX_DEPTH_BELOW and (depth == 0 or names.holds_by_name(entry.name) != "data"):
                        pending.append((entry.path, depth + 1))
                elif fnmatchcase(entry.name, pattern) and names.holds_by_name(entry.name) != "data":
                    # Further down there are data sets, so a suffix such as `.npy` is not enough.
                    is_named = names.may_be_checkpoint(entry.name) and (not depth or names.suggests_model(entry.name))
                    if is_checkpoint or is_named:
                        yield entry.path


def _glob_for(group: list[Entry], groups: list[list[Entry]]) -> str:
    """Return a pattern that selects the series of `group`, and no other group's."""
    others = [entry for other in groups if other is not group for entry in other]
    name = escape(group[0].name)
    loose = names.series_of(name, "*")
    return names.series_of(name, "[0-9]*") if any(fnmatchcase(entry.name, loose) for entry in others) else loose


def _candidates(tree: FolderTree, folder: str, glob: str | None) -> list[Entry]:
    try:
        tree.entries(folder)
    except FileNotFoundError:
        return []
    pattern = glob and glob.rstrip("/")
    if pattern and "/" in pattern:
        matches = dict.fromkeys(_matches(tree, folder, pattern))
        return sort_newest_first([entry for entry in matches if _is_candidate(tree, entry, pattern)])
    return sort_newest_first(_candidates_in(tree, folder, pattern))


def _candidates_in(tree: FolderTree, folder: str, pattern: str | None, depth: int = 0) -> list[Entry]:
    found = []
    is_numbered_itself = tree.layout(folder) in ("numbered", "unstarted")
    for entry in tree.visible(folder) if is_numbered_itself else tree.non_members(folder):
        if fnmatchcase(entry.name, pattern or "*") and _is_candidate(tree, entry, pattern):
            found.append(entry)
        elif entry.is_folder and depth < _MAX_FRAMEWORK_DEPTH and names.leads_to_checkpoints(entry.name):
            found += _candidates_in(tree, entry.path, pattern, depth + 1)
    if not found and tree.layout(folder) == "model" and TRAINING_ARGS not in tree.names(folder):
        # A script may overwrite one `model.safetensors` again and again, beside its `config.json`.
        members = tree.members(folder)
        return [entry for entry in members if len(members) == 1 and fnmatchcase(entry.name, pattern or "*")]
    return found


def _is_candidate(tree: FolderTree, entry: Entry, pattern: str | None) -> bool:
    if entry.is_folder and locations.is_url(entry.path) and names.is_checkpoint_folder_name(entry.name):
        return True  # To list each folder would take a request for every checkpoint ever saved.
    if pattern and not entry.is_folder and names.has_general_suffix(entry.name):
        return not names.is_never_a_checkpoint(entry.name)
    return entry.name != TRAINING_ARGS and tree.is_worth_checking(entry)


def _matches(tree: FolderTree, folder: str, pattern: str, depth: int = 0) -> Iterator[Entry]:
    """Yield the entries that match a pattern with slashes, in which `**` stands for any number of folders."""
    if not (parts := [part for part in pattern.split("/") if part not in ("", ".")]) or depth > MAX_GLOB_DEPTH:
        return
    first, rest = parts[0], "/".join(parts[1:])
    if first == "**":
        yield from _matches(tree, folder, rest or "*", depth)
    with suppress(FileNotFoundError):
        for entry in tree.visible(folder):
            if first != "**" and not fnmatchcase(entry.name, first):
                continue
            if first != "**" and not rest:
                yield entry
            elif entry.is_folder:
                yield from _matches(tree, entry.path, pattern if first == "**" else rest, depth + 1)
