"""What `--resume` does in each Python process of a job before torch is imported. `sitecustomize` calls `start`."""

import json
import os
import random
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torchward.checkpoint import layout
from torchward.checkpoint.versions import too_old
from torchward.findings import printable
from torchward.findings.debug import debug
from torchward.record import channel, events
from torchward.resume import files, notes, refusal
from torchward.resume.loops import hooks, sources
from torchward.resume.notes import SnapshotNotes
from torchward.resume.protocol import ResumeSettings
from torchward.storage import locations

_SEEDS_VARIABLE = "_TORCHWARD_SEEDS"


@dataclass
class ResumeLaunch:
    """What this process has found in the folder.

    Attributes:
        folder: Where its snapshots are. A job that runs training scripts in turn has a sub-folder for each later one.
        saved: The notes of the snapshot that it will resume from, if any.
        seeds: The seed of this process, by its name.
    """

    settings: ResumeSettings
    folder: str
    attempt: str
    saved: SnapshotNotes | None
    path: str | None
    seeds: dict[str, int]


def start(imports: Any, open_hook: ModuleType) -> None:
    """`imports` and `open_hook` are the guard's modules of those names."""
    if (settings := ResumeSettings.from_environment()) is None:
        return
    launch = _find_snapshot(settings)
    is_held_back = launch.saved is not None or settings.drill_steps is not None
    captured = launch.saved.files_of_node(files.node_name()) if launch.saved else None
    files.start(
        launch.folder, launch.attempt, is_held_back, captured, open_hook=open_hook, when_imported=imports.when_imported
    )
    sessions: list[Any] = []

    def on_module_start(file: sources.SourceFile, namespace: dict[str, Any]) -> None:
        if len(sources.namespaces) == 1 and not launch.seeds:
            _check_before_set_up(launch)
            _seed_generators(launch, file, imports)
        for loop in file.rewritten.loops:
            hooks.LoopSite(file, loop, namespace)

    def on_module_end(namespace: dict[str, Any]) -> None:
        for session in sessions:
            session.module_imported(namespace)

    def start_session(torch: ModuleType) -> None:
        if hasattr(torch, "autograd"):
            if reason := too_old("--resume", torch.__version__):
                refusal.refuse(None, None, f"{reason}. Upgrade torch, or leave --resume out", [], can_accept=False)
            try:
                from torchward.resume.session import ResumeSession

                sessions.append(ResumeSession(launch, imports.when_imported))
            except Exception as error:
                channel.send(events.SnapshotsUnavailable(f"torchward failed with {error!r}"))

    sources.install(on_module_start, on_module_end)
    imports.when_imported("torch", start_session)


def inherited_seeds() -> dict[str, int]:
    """Return the seeds of the processes that started this one. The parent of `mp.spawn` may have split the data."""
    return dict(json.loads(os.environ.get(_SEEDS_VARIABLE, "{}")))


def _find_snapshot(settings: ResumeSettings) -> ResumeLaunch:
    # When torchrun restarts its workers, they resume as a new launch would.
    attempt = settings.attempt + os.environ.get("TORCHELASTIC_RESTART_COUNT", "").lstrip("0")
    folder, number = settings.folder, 1
    while (found := notes.candidates(folder)) and any(each.attempt == attempt for _, each in found):
        number += 1
        folder = locations.join(settings.folder, f"script-{number}")
    if not found:
        return ResumeLaunch(settings, folder, attempt, None, None, {})
    return ResumeLaunch(settings, folder, attempt, found[0][1], found[0][0].path, {})


def _check_before_set_up(launch: ResumeLaunch) -> None:
    if (saved := launch.saved) is None:
        if steps := layout.list_steps(launch.folder):
            reason = f"{printable(launch.folder)} holds checkpoints that --resume has no notes of"
            refusal.refuse(None, steps[0].path, reason, [], can_accept=False)
    elif saved.version != notes.VERSION:
        refusal.refuse(saved, launch.path, "a newer torchward took the snapshot", [], can_accept=False)
    elif not launch.settings.accept_changes:
        now = {name: sources.digest_on_disk(name) for name in saved.sources}
        changed = [
            f"{name} {'has changed' if now[name] else 'is gone'}" for name in now if now[name] != saved.sources[name]
        ]
        if changed:
            refusal.refuse(saved, launch.path, "the source has changed", changed, can_accept=True)


def _seed_generators(launch: ResumeLaunch, main: sources.SourceFile, imports: Any) -> None:
    """Replace the random seeds of a fresh process with one that is on record, so an unseeded set-up can be repeated."""
    process = sys.modules["multiprocessing"].current_process().name if "multiprocessing" in sys.modules else ""
    rank = os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_PROCID", "").lstrip("0")
    name = f"{main.name} {rank} {process.removeprefix('MainProcess')}".strip()
    seed = launch.seeds[name] = (launch.saved.seeds.get(name) if launch.saved else None) or int(os.urandom(4).hex(), 16)
    os.environ[_SEEDS_VARIABLE] = json.dumps(inherited_seeds() | launch.seeds)
    if "torch" in sys.modules:
        debug("the generators are not seeded, because a library has run before the user's code")
        return
    random.seed(seed + 1)  # With one seed, Python and torch would give related numbers.
    imports.when_imported("numpy.random", lambda module: module.seed(seed ^ 1))
    imports.when_imported(
        "torch", lambda torch: hasattr(torch, "manual_seed") and torch.default_generator.manual_seed(seed)
    )
