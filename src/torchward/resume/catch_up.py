"""A resumed job, from its start until the verdict: loading the snapshot, restoring it and judging the replay."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

from torchward.checkpoint.distributed.ranks import world_size
from torchward.findings.debug import debug
from torchward.record import channel, events
from torchward.resume import distributed, files, proof, refusal
from torchward.resume.loops import sources
from torchward.resume.snapshots import LoadedSnapshot, SnapshotFolder
from torchward.resume.startup import ResumeLaunch
from torchward.resume.state import generators, rates
from torchward.resume.state.kinds import parallel
from torchward.resume.state.kinds.iterators import RangeIteratorKind
from torchward.resume.state.restore import StateRestore
from torchward.resume.state.scan import Baseline, Roots

_SPARE_STEPS = 100
_SHARED_LINES = 20
_BEST_FIRST = ("exact", "close", "unverified", "refused")


class CatchUp:
    """One process's attempt to continue from a snapshot.

    Attributes:
        has_begun: Whether this process has entered a training loop. Other processes of the job never do.
        steps_to_replay: How many steps the snapshot's proof has.
        ranks: Set before the snapshot is loaded, if the job has several.
    """

    def __init__(self, launch: ResumeLaunch, folder: SnapshotFolder) -> None:
        assert launch.saved is not None
        self.has_begun = False
        self.steps_to_replay = 0
        self.ranks: distributed.RankAgreement | None = None
        self._launch, self._folder = launch, folder
        self._notes, self._path = launch.saved, launch.path
        self._snapshot: LoadedSnapshot | None = None
        self._accepted: list[str] = []
        self._missed: str | None = None
        self._outputs: dict[int, int] = {}

    def load(self) -> LoadedSnapshot:
        if self._snapshot is None:
            self.has_begun = True
            if self._notes.ranks != world_size():
                difference = f"it was {self._notes.ranks}, and is {world_size()}"
                self.refuse("the number of ranks has changed", [difference], can_accept=False)
            files.flush()
            try:
                self._folder.store.lock()
                self._snapshot = self._folder.load()
            except Exception as error:
                self.refuse("the snapshot cannot be loaded", str(error).splitlines()[:1], can_accept=False)
            if self._snapshot is None:
                self.refuse("the snapshot has disappeared", [], can_accept=False)
            self._notes, self._path = self._snapshot.notes, self._snapshot.path
        return self._snapshot

    def position(self) -> Any:
        if self._missed is not None:
            self.refuse_at_exit()
        return self.load().graph["position"]

    def mute(self) -> None:
        if not self._outputs and not os.environ.get("TORCHWARD_DEBUG"):
            refusal.flush_output()
            self._outputs = {fd: os.dup(fd) for fd in (1, 2)}
            null = os.open(os.devnull, os.O_WRONLY)
            for fd in self._outputs:
                os.dup2(null, fd)
            os.close(null)
            hook = sys.excepthook
            sys.excepthook = lambda *error: self._unmute() or hook(*error)  # type: ignore[func-returns-value]

    def restore(self, roots: Callable[[], Roots], baseline: Baseline, *, is_final: bool) -> proof.ProofRecorder | None:
        """If this is the last level of the position, return the recorder for the replay."""
        snapshot = self.load()
        graph = snapshot.graph
        _import_missing_modules(graph["roots"])
        parallel.reshard()
        if is_final:
            parallel.restore_buckets(graph.get("buckets", []))
        StateRestore(graph, snapshot.tensors, baseline, with_iterators=False).run(roots())
        if not is_final:
            return None
        self._unmute()  # Workers are about to start, and would inherit it.
        restore = StateRestore(graph, snapshot.tensors, baseline, with_iterators=True)
        RangeIteratorKind.accepts_other_end = self._launch.settings.accept_changes
        restore.run(roots())
        if restore.problems:
            self.refuse("some of the job's state cannot be restored", restore.problems, can_accept=False)
        if restore.lost:
            self._differs("the loop changes state that a snapshot cannot hold", restore.lost)
        if not self._launch.settings.accept_changes:
            restore.restore_small_arrays()
        if changed := restore.changed_data():
            self._differs("the set-up gave other data than in the first run", [f"{name} differs" for name in changed])
        watched = [(name, restore.value_of(each), parts) for name, each, parts in graph["watched"]]
        if self._launch.settings.accept_changes:
            rates.rescale(watched, baseline, graph["rates"])
        restore.mark_as_changed()
        baseline.release()
        baseline.is_late = graph["is_late"]
        self._with_all_ranks("restored", None)
        try:
            files.reached_snapshot(self._notes.files)
        except files.CannotContinueFile as error:
            self.refuse("one of the job's files cannot be continued", [str(error)], can_accept=False)
        generators.restore(graph["generators"])
        snapshot.tensors.clear()
        graph.clear()
        recorded = self._recorded()
        self.steps_to_replay = len(recorded.steps) if recorded.state is None else proof.STEPS
        return proof.ProofRecorder(watched, with_inputs=any(step["inputs"] for step in recorded.steps))

    def judge(self, replayed: proof.Proof) -> proof.ReplayVerdict:
        """Return the worst verdict of any rank."""
        own = proof.compare(self._recorded(), replayed)
        if self.ranks is None:
            return own
        own = proof.ReplayVerdict(own.name, [f"rank {self.ranks.rank}: {each}" for each in own.details])
        if own.name == "refused" and not self._launch.settings.accept_changes:
            return own  # The refusal reaches the other ranks wherever they are.
        verdicts = self._with_all_ranks("verdict", [own.name, own.details, self._accepted])
        self._accepted = list(dict.fromkeys(note for _, _, notes in verdicts for note in notes))
        return proof.ReplayVerdict(*max(verdicts, key=lambda each: _BEST_FIRST.index(each[0]))[:2])

    def conclude(self, verdict: proof.ReplayVerdict, replayed: int) -> bool:
        """Refuse, or let the job write its files again. Return whether it should take a snapshot at once."""
        name, notes, settings = verdict.name, verdict.details, self._launch.settings
        if name == "refused":
            self._differs("the replayed steps do not match the first run", verdict.details)
            name, notes = "unverified", []
        replayed = min(replayed, len(self._recorded().steps))
        event = events.Resumed(self._notes.step, self._notes.position, name, replayed, notes + self._accepted)
        if settings.drill_steps:
            refusal.leave(event, 0)
        files.accept(self._notes.files)
        self._folder.store.ranks.on_first(self._record_resume)
        channel.send(event)
        return settings.accept_changes or name == "unverified"

    def check_progress(self, steps: int) -> None:
        """A job that trains on without reaching the position must not do so for hours with its files held back."""
        if self._missed is not None:
            self.refuse_at_exit()
        if steps > self._notes.step + _SPARE_STEPS:
            self.refuse("the script trains without reaching the snapshot's loop", self._notes.loops, can_accept=False)

    def miss(self, reason: str) -> None:
        """An exception may be on its way out, so the refusal waits until that has been printed."""
        self._missed = self._missed or reason
        self._unmute()

    def refuse_at_exit(self) -> NoReturn:
        error = getattr(sys, "last_value", None)
        details = [line.strip() for line in traceback.format_exception_only(error)] if error else []
        self.refuse(self._missed or "the script ended before the snapshot's position", details, can_accept=False)

    def refuse(self, reason: str, differences: list[str], *, can_accept: bool) -> NoReturn:
        self._unmute()
        if self.ranks is not None:
            self.ranks.end({"reason": reason, "differences": differences[:_SHARED_LINES], "can_accept": can_accept})
        self._folder.store.unlock()
        refusal.refuse(self._notes, self._path, reason, differences, can_accept=can_accept)

    def _with_all_ranks(self, topic: str, value: Any) -> list[Any]:
        """Wait for the other ranks. Those of a node share one view of the files, which is about to change."""
        if self.ranks is None:
            return [value]
        files.flush()
        if (values := self.ranks.exchange(topic, self._notes.step, value, distributed.LONG_WAIT_SECONDS)) is None:
            self.refuse("another rank did not get through the replay", [], can_accept=False)
        return values

    def _differs(self, reason: str, differences: list[str]) -> None:
        if not self._launch.settings.accept_changes:
            self.refuse(reason, differences, can_accept=True)
        self._accepted.append(f"Accepted: {reason} ({'; '.join(differences[:3])}).")

    def _recorded(self) -> proof.Proof:
        return proof.Proof(**(self._notes.proof or {}))

    def _record_resume(self) -> None:
        self._folder.tidy(after=self._notes.step)
        self._notes.attempt = self._launch.attempt
        try:
            self._folder.write_notes(self._notes)
        except OSError as error:
            debug("cannot note the resume in %s: %s", self._folder.folder, error)

    def _unmute(self) -> None:
        refusal.flush_output()
        while self._outputs:
            fd, original = self._outputs.popitem()
            os.dup2(original, fd)
            os.close(original)


def _import_missing_modules(roots: dict[tuple[Any, ...], int]) -> None:
    """Import the user's modules that the first run imported only inside its loop."""
    for kind, *names in roots:
        if kind == "module" and tuple(names) not in sources.namespaces and names[1] not in sys.modules:
            with suppress(ImportError, ValueError):
                if sources.is_users_file(getattr(importlib.util.find_spec(names[1]), "origin", None) or ""):
                    importlib.import_module(names[1])
