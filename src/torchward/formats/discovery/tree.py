"""Decide which entries of a folder are checkpoints, and which files make up each one."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from torchward.formats.discovery import names as naming
from torchward.formats.discovery.names import is_checkpoint_folder_name, position_of, series_of
from torchward.formats.files.identify import HEAD_BYTES, Content, identify
from torchward.formats.files.verify import is_dangling, verify_path
from torchward.formats.folders import dcp, layouts
from torchward.formats.folders.layouts import FolderLayout
from torchward.formats.result import CheckResult, Holds
from torchward.formats.source import ReadPass
from torchward.storage import locations
from torchward.storage.folders import UNFINISHED, UNFINISHED_WITHOUT_INDEX, is_marked_unfinished
from torchward.storage.locations import Entry

MAX_DEPTH = 3
"""How many levels below a checkpoint's folder its files may be."""

_NEIGHBOURS = 2  # On each side.
_MAX_PEEKS_PER_FOLDER = 8
_TORCH_CONTENTS = ("torch-zip", "torch-legacy", "safetensors")


class FolderTree:
    """A cached view of the file system, in which each folder is listed once and each file is identified once."""

    def __init__(self) -> None:
        self._entries: dict[str, list[Entry]] = {}
        self._layouts: dict[str, FolderLayout | None] = {}
        self._is_one_step = functools.cache(self._holds_one_step)
        self._content = functools.cache(_content)
        self._series = functools.cache(self._group_by_series)
        self.peek = functools.cache(self._peek)

    def forget(self, folder: str, depth: int = MAX_DEPTH) -> None:
        """Drop what is known of `folder`. A job may have gone on writing while other checkpoints were read."""
        for entry in self._entries.pop(folder, ()):
            if entry.is_folder and depth:
                self.forget(entry.path, depth - 1)
        self._layouts.pop(folder, None)

    def entries(self, folder: str) -> list[Entry]:
        """List a folder, without hidden and temporary files. `.metadata` and the mark of an unfinished save stay."""
        if folder not in self._entries:
            self._entries[folder] = [
                entry
                for entry in sorted(locations.entries(folder), key=lambda entry: entry.path)
                if not naming.is_ignored(entry.name)
                or entry.name in (UNFINISHED, UNFINISHED_WITHOUT_INDEX, dcp.METADATA_NAME)
            ]
        return self._entries[folder]

    def visible(self, folder: str) -> list[Entry]:
        return [entry for entry in self.entries(folder) if not entry.name.startswith(".")]

    def names(self, folder: str) -> frozenset[str]:
        """Return the names in a folder. That of a subfolder ends in a slash."""
        return frozenset(entry.name + "/" * entry.is_folder for entry in self.entries(folder))

    def layout(self, folder: str) -> FolderLayout | None:
        """Return which kind of checkpoint a folder is, or None if it is not one itself."""
        if folder not in self._layouts:
            self._layouts[folder] = self._layout(folder)
        return self._layouts[folder]

    def is_resumable(self, folder: str) -> bool:
        """Whether a framework saved the state of training there, and not only a model."""
        return layouts.framework_layout(name_of(folder), self.names(folder)) not in (None, "model")

    def is_checkpoint(self, entry: Entry) -> bool:
        """Whether the name or the contents show that this is a checkpoint, damaged or not."""
        name = entry.name
        if entry.is_folder:
            with suppress(PermissionError, FileNotFoundError):
                return self.layout(entry.path) is not None
            return is_checkpoint_folder_name(name)
        if naming.has_torch_name(name):
            return True
        if naming.is_never_a_checkpoint(name):
            return False
        if self._shows_checkpoint(entry) or (is_checkpoint_folder_name(name) and is_dangling(entry.path)):
            return True
        # An empty or cut `run_30.pkl` is a failed save if `run_20.pkl` is a checkpoint.
        may_be_cut = not name.endswith(".npy") and self._content(entry) not in ("other", "message")
        return may_be_cut and any(not e.is_folder and self._shows_checkpoint(e) for e in self.neighbours(entry.path))

    def is_worth_checking(self, entry: Entry) -> bool:
        """Whether this is a checkpoint, or a pickle, array or zip whose name does not rule that out."""
        name = entry.name
        is_general = not entry.is_folder and naming.has_general_suffix(name) and naming.holds_by_name(name) != "data"
        return is_general or self.is_checkpoint(entry)

    def members(self, folder: str) -> list[Entry]:
        """Return the files to verify in a checkpoint folder, and the subfolders that belong to it."""
        counts = self.is_worth_checking if self.layout(folder) == "numbered" else self.is_checkpoint
        parts = [entry for entry in self.visible(folder) if not self._stands_alone(entry, folder)]
        return [entry for entry in parts if entry.is_folder or counts(entry)]

    def non_members(self, folder: str) -> list[Entry]:
        """Return what is in a folder without being a part of the checkpoint that the folder may be."""
        if self.layout(folder) is None:
            return self.visible(folder)
        return [entry for entry in self.visible(folder) if self._stands_alone(entry, folder)]

    def neighbours(self, path: str) -> list[Entry]:
        """Return the few entries before and after `path` whose names differ from its name only in their numbers."""
        series, at = self._place_in_series(path)
        return series[max(0, at - _NEIGHBOURS) : at] + series[at + 1 : at + 1 + _NEIGHBOURS]

    def earlier(self, folder: str) -> list[str]:
        """Return the checkpoint folders just before this one in its series, nearest first."""
        own = _numbers(name_of(folder))
        before = [entry for entry in self.neighbours(folder) if entry.is_folder and _numbers(entry.name) < own]
        return [entry.path for entry in reversed(before) if self._holds_checkpoint(entry.path, MAX_DEPTH)]

    def size_and_time(self, entry: Entry) -> tuple[int, float]:
        """Return a checkpoint's size, and when the last of its files was written."""
        files = []
        with suppress(OSError):
            files = list(self._files_of(entry, MAX_DEPTH + 1))
        return sum(file.size for file in files), max((file.modified for file in files), default=entry.modified)

    def _files_of(self, entry: Entry, depth: int) -> Iterator[Entry]:
        if not entry.is_folder:
            yield entry
        elif depth and (depth <= MAX_DEPTH or self.layout(entry.path)):
            for part in self.entries(entry.path):
                if not self._stands_alone(part, entry.path):
                    yield from self._files_of(part, depth - 1)

    def _peek(self, entry: Entry) -> CheckResult | None:
        """Find out what a checkpoint holds, without reading its tensors. Returns None if it cannot be read."""
        with suppress(OSError):
            if not entry.is_folder:
                return verify_path(entry.path, ReadPass(quick=True))
            if (layout := self.layout(entry.path)) not in (None, "unstarted"):
                files = [file for file in self._files_of(entry, MAX_DEPTH + 1) if self.is_checkpoint(file)]
                parts = map(self.peek, files[:_MAX_PEEKS_PER_FOLDER] if layout == "numbered" else [])
                holds = holds_together(layout, [part.holds for part in parts if part])
                return CheckResult(entry.path, "folder", "ok", "none", "was not verified", holds=holds)
        return None

    def _shows_checkpoint(self, file: Entry) -> bool:
        """Whether a file without one of torch's suffixes is a checkpoint all the same."""
        is_named = naming.suggests_model(file.name) and not naming.holds_by_name(file.name)
        if is_named and naming.has_general_suffix(file.name):
            return True
        content = "npy" if file.name.endswith(".npy") else self._content(file)
        if content not in ("pickle", "zip", "compressed"):
            return content in _TORCH_CONTENTS
        # A data set may be many thousands of pickles, so the first two of a series speak for all of it.
        samples = (self.peek(entry) for entry in self._place_in_series(file.path)[0][:2] or [file])
        return (is_named and content == "pickle") or any(sample and sample.holds_model for sample in samples)

    def _layout(self, folder: str) -> FolderLayout | None:
        name = name_of(folder)
        if layout := layouts.framework_layout(name, self.names(folder)):
            return layout
        if is_marked_unfinished(self.names(folder)):
            return "numbered"
        if self._is_one_step(folder) and self._holds_checkpoint(folder, MAX_DEPTH):
            return "numbered"
        if not (position_of(name) or is_checkpoint_folder_name(name)) or not self._is_bare(folder):
            return None
        others = [entry.path for entry in self.neighbours(folder) if entry.is_folder and not self._is_bare(entry.path)]
        if not others:
            is_certain = is_checkpoint_folder_name(name) and not name.isdigit() and not name.startswith("epoch")
            return "unstarted" if is_certain else None
        is_alike = self._is_one_step if is_checkpoint_folder_name(name) else self.is_resumable
        is_in_series = any(is_alike(path) and self._holds_checkpoint(path, MAX_DEPTH) for path in others)
        return "unstarted" if is_in_series else None

    def _is_bare(self, folder: str, depth: int = 1) -> bool:
        """Whether a folder holds no more than a save writes before the weights."""
        return all(
            depth and self._is_bare(entry.path, depth - 1) if entry.is_folder else entry.name in layouts.WRITTEN_FIRST
            for entry in self.visible(folder)
        )

    def _holds_one_step(self, folder: str) -> bool:
        name = name_of(folder)
        return is_checkpoint_folder_name(name) and (
            self.is_resumable(folder) or not naming.holds_a_run(name, [entry.name for entry in self.visible(folder)])
        )

    def _holds_checkpoint(self, folder: str, depth: int) -> bool:
        with suppress(PermissionError, FileNotFoundError):
            return layouts.framework_layout(name_of(folder), self.names(folder)) is not None or any(
                depth and self._holds_checkpoint(entry.path, depth - 1)
                if entry.is_folder
                else self.is_checkpoint(entry)
                for entry in self.visible(folder)
            )
        return False

    def _stands_alone(self, entry: Entry, folder: str) -> bool:
        """Whether `entry` is no part of the checkpoint `folder`. Trainer saves its final model beside its steps."""
        layout = self.layout(folder)
        if layout is None or self._is_one_step(folder):
            return False
        if layout == "model":
            return entry.is_folder or not layouts.is_part_of_model(entry.name)
        position = position_of(entry.name)
        is_deepspeed_tag = entry.is_folder and entry.name.startswith("global_step")
        return position is not None and position.is_labelled and not is_deepspeed_tag

    def _place_in_series(self, path: str) -> tuple[list[Entry], int]:
        try:
            return self._series(_parent(path))[name_of(path)]
        except (OSError, KeyError):
            return [], 0

    def _group_by_series(self, folder: str) -> dict[str, tuple[list[Entry], int]]:
        """Map each name in a folder to its series, and to its index in that."""
        groups = defaultdict(list)
        for entry in sorted(self.visible(folder), key=lambda entry: _numbers(entry.name)):
            groups[series_of(entry.name)].append(entry)
        return {entry.name: (series, at) for series in groups.values() for at, entry in enumerate(series)}


def holds_together(layout: FolderLayout, parts: list[Holds | None]) -> Holds | None:
    """Return what a checkpoint folder holds, given what each of its files holds."""
    if layout == "model":
        return "model"
    if layout not in ("numbered", "unstarted") or "model+optimizer" in parts or {"model", "optimizer"} <= set(parts):
        return "model+optimizer"
    return "model" if "model" in parts else "data" if set(parts) == {"data"} else None


def name_of(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2] if locations.is_url(path) else os.path.basename(os.path.abspath(path))


def _parent(path: str) -> str:
    if locations.is_url(path):
        return path.rstrip("/").rpartition("/")[0]
    parent, name = os.path.split(path.rstrip(os.sep))
    return os.path.join(path, os.pardir) if name in (os.curdir, os.pardir) else parent or os.curdir


def _numbers(name: str) -> tuple[int, ...]:
    position = position_of(name, in_series=True)
    return position.numbers if position else ()


def _content(entry: Entry) -> Content:
    if not entry.size:  # A pipe has no size either, and opening it would block.
        return "stub"

    def read_head() -> bytes:
        with locations.open_read(entry.path) as file:
            return file.read(HEAD_BYTES)

    try:
        return identify(locations.again_if_replaced(read_head))
    except (PermissionError, FileNotFoundError):
        return "other"
