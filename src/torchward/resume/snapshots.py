"""A folder of snapshots, on the store of `Checkpoints`.

A snapshot is a checkpoint with one key for each model, which holds its `state_dict`. torchward's header has the rest:
`resume.graph` is a pickle of built-in values, as bytes in a tensor, and `resume.tensors` are the tensors it refers to.
With several ranks each has its own header, which names the tensors that are items of the checkpoint folder.
"""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from torchward.checkpoint import layout
from torchward.checkpoint.pruning import Retention
from torchward.checkpoint.state import models, values
from torchward.checkpoint.state.job_state import CapturedState
from torchward.checkpoint.store import StepStore
from torchward.findings.debug import debug
from torchward.record.save_report import SaveReport
from torchward.resume import notes as notes_file
from torchward.resume.notes import SnapshotNotes
from torchward.resume.state import pickling
from torchward.resume.state.capture import CapturedObjects
from torchward.resume.state.kinds import tensors
from torchward.storage import buckets, folders, locations
from torchward.storage.save import save_stream

_KEPT = 2  # The older one has its proof while the newer is recording its own, and stands in if that one is damaged.
_ITEMS = "torchward_tensors"
_NOTES_NAME = re.compile(r"resume-(\d+)\.json(\.\d+)?")


@dataclass(frozen=True)
class LoadedSnapshot:
    path: str
    notes: SnapshotNotes
    graph: dict[str, Any]
    tensors: list[torch.Tensor]


class SnapshotFolder:
    def __init__(self, folder: str) -> None:
        self.store = StepStore(folder, Retention(last=_KEPT))
        self.folder = self.store.folder

    def start_save(self, notes: SnapshotNotes, captured: CapturedObjects) -> None:
        """Return once the job's state may change again. `store.wait` waits for the rest."""
        graph = torch.frombuffer(bytearray(pickling.dump_builtins(captured.graph)), dtype=torch.uint8)
        header = {"resume": {"version": notes_file.VERSION, "graph": graph, "tensors": captured.tensors}}
        data = {**captured.weights, layout.HEADER: header}
        parameters = [each for weights in captured.weights.values() for each in weights.values()]
        if self.store.ranks.size > 1:
            header["resume"]["tensors"], data[_ITEMS] = _as_items(captured)
            notes.add_ranks(self.store.ranks.gather(notes)[1:])
        self.store.ranks.on_first(lambda: self.write_notes(notes))
        self.store.save(notes.step, CapturedState(data, models.are_finite(parameters), {}), {}, background=True)

    def write_notes(self, notes: SnapshotNotes) -> None:
        path, data = notes_file.path_of(self.folder, notes.step), notes.encode()
        buckets.write_version(path, lambda to: save_stream(to, lambda write: write(data), len(data), SaveReport(to)))

    def load(self) -> LoadedSnapshot | None:
        """Load the best snapshot that is not damaged. Raises `DamagedCheckpoint` if all are."""
        notes = dict(self.store.ranks.on_first(lambda: notes_file.candidates(self.folder)))
        if (found := self.store.load_newest(None, candidates=list(notes))) is None:
            return None
        stored, data = found
        own = data[layout.HEADER]["resume"]
        graph = pickling.load_builtins(bytes(tensors.memory_of(own["graph"])))
        saved = [each if isinstance(each, torch.Tensor) else values.find(data, each) for each in own["tensors"]]
        return LoadedSnapshot(stored.path, notes[stored].of_rank(self.store.ranks.rank), graph, saved)

    def find(self, step: int) -> tuple[str, int]:
        """Return the path and the size of a snapshot."""
        entry = next(stored.entry for stored in layout.list_steps(self.folder) if stored.step == step)
        return entry.path, sum(each.size for each in (locations.entries(entry.path) if entry.is_folder else [entry]))

    def tidy(self, *, after: int | None = None) -> None:
        """Remove the notes of pruned snapshots, and any snapshot later than `after`, which the job will not pass."""
        try:
            kept = set()
            for stored in layout.list_steps(self.folder):
                notes = notes_file.read(self.folder, stored.step)
                if after is not None and stored.step > after and notes is not None:
                    folders.remove(stored.path)
                else:
                    kept.add(stored.step)
            for entry in locations.entries(self.folder):
                if (match := _NOTES_NAME.fullmatch(entry.name)) and int(match[1]) not in kept:
                    with suppress(FileNotFoundError):
                        folders.remove(entry.path)
        except OSError as error:
            debug("cannot tidy %s: %s", self.folder, error)


def _as_items(captured: CapturedObjects) -> tuple[list[Any], dict[str, torch.Tensor]]:
    """Return each tensor's keys in the checkpoint, and the tensors that are not among the models' weights.

    The store writes an item once if the ranks have the same data under the same name, as they do under DDP. A name goes
    by the size, which stays the same when one rank has other variables too.
    """

    def place(tensor: torch.Tensor) -> tuple[Any, ...]:
        part = values.local_part(tensor)
        return part.data_ptr(), part.shape, part.stride(), part.dtype

    weights = {
        place(each): ((name, key), each) for name, state in captured.weights.items() for key, each in state.items()
    }
    keys: list[Any] = []
    items: dict[str, torch.Tensor] = {}
    counts: Counter[int] = Counter()
    for tensor in captured.tensors:
        if not (values.is_dense(tensor) and tensor.numel()):
            keys.append(tensor)
            continue
        found, weight = weights.get(place(tensor), (None, None))
        if weight is tensor and not (tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()):
            found, tensor = None, tensors.as_bytes(tensor.untyped_storage())  # The graph needs its whole storage.
        if found is None or any(each.is_replicate() for each in getattr(weight, "placements", ())):  # They may differ.
            counts[tensor.nbytes] += 1
            found = _ITEMS, f"{tensor.nbytes}_{counts[tensor.nbytes]}"
            items[found[1]] = tensor
        keys.append(found)
    return keys, items
