"""The JSON file beside each snapshot. A job reads it as it starts, before torch is imported.

This is a stored format, as is the snapshot's own layout in `snapshots.py`. `VERSION` covers both.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from typing import Any

from torchward.checkpoint import layout
from torchward.findings.debug import debug
from torchward.storage import buckets, locations

VERSION = 1


@dataclass
class SnapshotNotes:
    """What a job needs to know before it loads a snapshot, and the proof that it is checked against.

    Attributes:
        attempt: The launch that took the snapshot, or that last resumed from it.
        seeds: By process, the seed that its random number generators had before the script set any.
        sources: The digest of each of the user's source files.
        loops: The loops that have been training loops so far.
        weights: The keys under which `torch.load` finds the models.
        files: What `resume.files` knows of the job's own files.
        proof: A `Proof`, or None if the job was killed before it had recorded one.
        node: The node of rank 0, to which `files` and `proof` belong.
        other_ranks: The `node`, `files` and `proof` of ranks 1 and up.
    """

    version: int = VERSION
    step: int = 0
    position: str = ""
    attempt: str = ""
    ranks: int = 1
    seeds: dict[str, int] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    loops: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    files: dict[str, Any] = field(default_factory=dict)
    proof: dict[str, Any] | None = None
    node: str = "0"
    other_ranks: list[dict[str, Any]] = field(default_factory=list)

    def add_ranks(self, others: list["SnapshotNotes"]) -> None:
        for other in others:
            self.seeds, self.sources = other.seeds | self.seeds, other.sources | self.sources
            self.loops = sorted({*self.loops, *other.loops})
            self.other_ranks.append({"node": other.node, "files": other.files, "proof": None})

    def set_proofs(self, proofs: list[dict[str, Any]] | None) -> None:
        """If one rank ran out of time, keep the steps that all have, so that they replay equally many."""
        if proofs and any(each["state"] is None for each in proofs):
            count = min(len(each["steps"]) for each in proofs)
            proofs = [{"steps": each["steps"][:count], "state": None, "at_end": False} for each in proofs]
        self.proof = proofs[0] if proofs else None
        for other, proof in zip(self.other_ranks, (proofs or [])[1:], strict=False):
            other["proof"] = proof

    def of_rank(self, rank: int) -> "SnapshotNotes":
        return replace(self, **self.other_ranks[rank - 1]) if rank else self

    def files_of_node(self, node: str) -> dict[str, Any]:
        return next((each["files"] for each in [vars(self), *self.other_ranks] if each["node"] == node), self.files)

    def encode(self) -> bytes:
        return json.dumps(vars(self)).encode()


def path_of(folder: str, step: int) -> str:
    return locations.join(folder, f"resume-{step:08d}.json")


def read(folder: str, step: int) -> SnapshotNotes | None:
    path = buckets.latest_version(path_of(folder, step))
    with suppress(FileNotFoundError, ValueError, AttributeError), locations.open_read(path) as file:
        keys = json.load(file).items()
        known = {each.name for each in fields(SnapshotNotes)}
        return SnapshotNotes(**{name: value for name, value in keys if name in known})
    debug("the notes of step %d in %s are missing or damaged", step, folder)
    return None


def candidates(folder: str) -> list[tuple[layout.StoredStep, SnapshotNotes]]:
    """Return the snapshots to resume from, best first: the newest that has a proof, and last those that have none."""
    found = [(stored, notes) for stored in layout.list_steps(folder) if (notes := read(folder, stored.step))]
    return sorted(found, key=lambda each: each[1].proof is None)
