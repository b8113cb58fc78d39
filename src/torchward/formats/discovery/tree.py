"""Which of the things in a folder are checkpoints, and which files make up each."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from torchward.formats.discovery.names import (
    holds_a_run,
    is_checkpoint_folder_name,
    is_checkpoint_name,
    is_never_a_checkpoint,
    is_passed_over,
    position_of,
    series_of,
)
from torchward.formats.files import is_dangling
from torchward.formats.folders import layouts
from torchward.formats.folders.layouts import Layout
from torchward.formats.identify import HEAD_BYTES, Content, identify
from torchward.storage import locations
from torchward.storage.folders import UNFINISHED
from torchward.storage.locations import Entry

MAX_DEPTH = 3
"""How far below a checkpoint's folder its parts may lie."""

_SIBLINGS_COMPARED = 2
_CHECKPOINT_CONTENTS = ("torch-zip", "torch-legacy", "safetensors")


class Tree:
    """One look at some folders: each is listed once, and each file's start is read at most once."""

    def __init__(self) -> None:
        self._entries: dict[str, list[Entry]] = {}
        self._layouts: dict[str, Layout | None] = {}
        self._is_one_step = functools.cache(self._holds_one_step)
        self._content = functools.cache(_content)
        self._series = functools.cache(self._group_by_series)

    def forget(self, folder: str) -> None:
        """Look at it afresh: a job may have gone on writing while other checkpoints were read."""
        for entry in self._entries.pop(folder, ()):
            if entry.is_folder:
                self.forget(entry.path)
        self._layouts.pop(folder, None)

    def entries(self, folder: str) -> list[Entry]:
        if folder not in self._entries:
            self._entries[folder] = locations.entries(folder)
        return self._entries[folder]

    def layout(self, folder: str) -> Layout | None:
        """None for a folder that is not itself a checkpoint."""
        if folder not in self._layouts:
            self._layouts[folder] = self._layout(folder)
        return self._layouts[folder]

    def names(self, folder: str) -> frozenset[str]:
        """A folder's name ends in a slash."""
        return frozenset(entry.name + "/" * entry.is_folder for entry in self.entries(folder))

    def visible(self, folder: str) -> list[Entry]:
        return sorted((entry for entry in self.entries(folder) if not is_passed_over(entry.name)), key=lambda e: e.path)

    def is_checkpoint(self, entry: Entry) -> bool:
        if entry.is_folder:
            with suppress(PermissionError, FileNotFoundError):
                return self.layout(entry.path) is not None
            return is_checkpoint_folder_name(entry.name)
        if is_checkpoint_name(entry.name):
            return True
        if is_never_a_checkpoint(entry.name):
            return False
        if (content := self._content(entry)) in ("other", "message"):
            return False
        if content in _CHECKPOINT_CONTENTS:
            return True
        if is_checkpoint_folder_name(entry.name) and is_dangling(entry.path):
            return True
        # An empty `state_30.pkl` is a failed save if `state_20.pkl` is a checkpoint.
        return any(not s.is_folder and self._content(s) in _CHECKPOINT_CONTENTS for s in self._neighbours(entry.path))

    def members(self, folder: str) -> list[Entry]:
        """The checkpoint files of a checkpoint folder, and the subfolders that belong to it."""
        parts = [entry for entry in self.visible(folder) if not self._stands_alone(entry, folder)]
        return [entry for entry in parts if entry.is_folder or self.is_checkpoint(entry)]

    def outsiders(self, folder: str) -> list[Entry]:
        """What a folder holds that is no part of the checkpoint that it may be itself."""
        if self.layout(folder) is None:
            return self.visible(folder)
        return [entry for entry in self.visible(folder) if self._stands_alone(entry, folder)]

    def earlier(self, folder: str) -> list[str]:
        """The checkpoint folders just before this one in its series."""
        own = _numbers(name_of(folder))
        before = [entry for entry in self._neighbours(folder) if entry.is_folder and _numbers(entry.name) < own]
        return [entry.path for entry in before if self._holds_checkpoint(entry.path, MAX_DEPTH)][::-1]

    def files_below(self, folder: str, depth: int = MAX_DEPTH) -> Iterator[Entry]:
        for entry in self.entries(folder):
            if not entry.is_folder:
                yield entry
            elif depth:
                yield from self.files_below(entry.path, depth - 1)

    def _layout(self, folder: str) -> Layout | None:
        name = name_of(folder)
        if layout := layouts.framework_layout(name, self.names(folder)):
            return layout
        if UNFINISHED in self.names(folder):
            return "numbered"
        if self._is_one_step(folder) and self._holds_checkpoint(folder, MAX_DEPTH):
            return "numbered"
        if not (position_of(name) or is_checkpoint_folder_name(name)) or not self._is_bare(folder):
            return None
        others = [entry.path for entry in self._neighbours(folder) if entry.is_folder and not self._is_bare(entry.path)]
        if not others:
            is_certain = is_checkpoint_folder_name(name) and not name.isdigit() and not name.startswith("epoch")
            return "unstarted" if is_certain else None
        is_ours = self._is_one_step if is_checkpoint_folder_name(name) else self.is_resumable
        return (
            "unstarted" if any(is_ours(path) and self._holds_checkpoint(path, MAX_DEPTH) for path in others) else None
        )

    def is_resumable(self, folder: str) -> bool:
        """Whether a framework saved the state of training there, and not only a model."""
        return layouts.framework_layout(name_of(folder), self.names(folder)) not in (None, "model")

    def _is_bare(self, folder: str, depth: int = 1) -> bool:
        entries = self.visible(folder)
        return layouts.could_be_unstarted([entry.name for entry in entries if not entry.is_folder]) and all(
            depth and self._is_bare(entry.path, depth - 1) for entry in entries if entry.is_folder
        )

    def _holds_one_step(self, folder: str) -> bool:
        name = name_of(folder)
        return is_checkpoint_folder_name(name) and (
            self.is_resumable(folder) or not holds_a_run(name, [entry.name for entry in self.visible(folder)])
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
        """Trainer leaves its final model at the top of the folder that also holds its checkpoints."""
        layout = self.layout(folder)
        if layout is None or self._is_one_step(folder):
            return False
        if layout == "model":
            return entry.is_folder or not layouts.is_part_of_model(entry.name)
        position = position_of(entry.name)
        return position is not None and position.is_labelled and not _is_deepspeed_tag(entry)

    def _neighbours(self, path: str) -> list[Entry]:
        """The few entries before and after this one whose names differ from its own only in their numbers."""
        try:
            series, at = self._series(_parent(path))[name_of(path)]
        except (OSError, KeyError):
            return []
        return series[max(0, at - _SIBLINGS_COMPARED) : at] + series[at + 1 : at + 1 + _SIBLINGS_COMPARED]

    def _group_by_series(self, folder: str) -> dict[str, tuple[list[Entry], int]]:
        """For each name, its series and its place in that."""
        groups = defaultdict(list)
        for entry in sorted(self.visible(folder), key=lambda entry: _numbers(entry.name)):
            groups[series_of(entry.name)].append(entry)
        return {entry.name: (series, at) for series in groups.values() for at, entry in enumerate(series)}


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


def _is_deepspeed_tag(entry: Entry) -> bool:
    return entry.is_folder and entry.name.startswith("global_step")


def _content(entry: Entry) -> Content:
    if not entry.size:  # Also a pipe, which would block.
        return "stub"
    try:
        return identify(locations.again_if_replaced(lambda: _head(entry.path)))
    except (PermissionError, FileNotFoundError):
        return "other"


def _head(path: str) -> bytes:
    with locations.open_read(path) as file:
        return file.read(HEAD_BYTES)
