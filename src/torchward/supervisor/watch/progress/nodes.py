"""Lets the `run`s of one job see each other's ranks. Each keeps one file up to date in the common record folder."""

import json
import os
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from torchward.diagnosis.events import Frame
from torchward.diagnosis.ranks.state import Collective, RankState
from torchward.findings import Finding
from torchward.findings.debug import debug
from torchward.storage import syscalls
from torchward.supervisor.watch.progress.stragglers import Sample

_SHORTEST_INTERVAL, _SECONDS_PER_NODE = 2.0, 0.25
_SILENT_SECONDS = 150.0  # NFS may show a file as it was up to a minute ago.
_SHARED_SAMPLES = 200
_LARGEST_FILE = 32 << 20


@dataclass(frozen=True)
class NodeView:
    """What one `run` sees. `hang` is the finding for which it has ended its part of the job."""

    ranks: list[RankState]
    samples: dict[int, list[Sample]] = field(default_factory=dict)
    idle_seconds: float = 0.0
    hang: Finding | None = None
    is_over: bool = False

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "NodeView":
        ranks = [RankState(**each) for each in data["ranks"]]
        for state in ranks:
            state.frames = [Frame(*frame) for frame in state.frames]
            state.collectives = state.collectives and [Collective(*each) for each in state.collectives]
        samples = {int(rank): [Sample(*each) for each in own] for rank, own in data["samples"].items()}
        hang = data["hang"] and Finding.from_dict(data["hang"])
        return cls(ranks, samples, float(data["idle_seconds"]), hang, bool(data["is_over"]))


class Nodes:
    """The exchange for one attempt. Files are handled in a thread, since a file server can block for ever."""

    def __init__(self, folder: str, job: str, run: str) -> None:
        self.job = job
        self._folder, self._prefix = folder, f"live-{job}-"
        self._name = f"{self._prefix}{run}.json"
        self._seen: dict[str, tuple[bytes, float, NodeView]] = {}  # With the time at which each last changed.
        self._thread: threading.Thread | None = None
        self._started_at = self._read_at = float("-inf")

    @property
    def others(self) -> list[NodeView]:
        """The other nodes. The ranks of one whose file has stopped changing are `silent`."""
        views = []
        for _, changed_at, view in list(self._seen.values()):
            if not view.is_over and self._read_at - changed_at > _SILENT_SECONDS + 2 * self._interval:
                silent = [replace(state, ending=state.ending or "silent") for state in view.ranks]
                view = NodeView(silent, is_over=True)
            views.append(view)
        return views

    @property
    def _interval(self) -> float:
        return max(_SHORTEST_INTERVAL, len(self._seen) * _SECONDS_PER_NODE)

    def due(self) -> bool:
        return time.monotonic() - self._started_at >= self._interval

    def exchange(self, view: NodeView, wait: float = 0.0) -> None:
        """Publish `view` and read the others, waiting up to `wait` seconds for that."""
        if self._thread is not None:
            self._thread.join(wait)
        if self._thread is None or not self._thread.is_alive():
            self._started_at = time.monotonic()
            samples = {rank: own[-_SHARED_SAMPLES:] for rank, own in view.samples.items()}
            data = json.dumps({**vars(view), "samples": samples, "time": time.time()}, default=vars).encode()
            self._thread = threading.Thread(target=self._exchange, args=(data, view), name="nodes", daemon=True)
            self._thread.start()
            self._thread.join(wait)

    def _exchange(self, data: bytes, own: NodeView) -> None:
        try:
            self._read()
            path = os.path.join(self._folder, self._name)
            with open(temporary := f"{path.removesuffix('.json')}-new.json", "wb") as file:
                file.write(data)
            syscalls.replace(temporary, path)
            if own.is_over:
                self._read()
                self._clean_up(own)
        except OSError as error:
            debug("the other nodes cannot be seen: %r", error)

    def _read(self) -> None:
        for name in os.listdir(self._folder):
            if name.startswith(self._prefix) and name != self._name and not name.endswith("-new.json"):
                with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    with open(os.path.join(self._folder, name), "rb") as file:
                        data = file.read(_LARGEST_FILE)
                    if name not in self._seen or self._seen[name][0] != data:
                        self._seen[name] = data, time.monotonic(), NodeView.from_dict(json.loads(data))
        self._read_at = time.monotonic()

    def _clean_up(self, own: NodeView) -> None:
        """The last `run` to end deletes the files. Until then, the others may need to know how a rank ended."""
        views = [own, *self.others]
        if all(view.is_over for view in views) and sum(len(view.ranks) for view in views) == own.ranks[0].world_size:
            for name in (self._name, *self._seen):
                with suppress(FileNotFoundError):
                    syscalls.unlink(os.path.join(self._folder, name))
