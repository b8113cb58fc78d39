"""What happens to the job's files at each stage of a launch."""

import atexit
import functools
import glob
import hashlib
import itertools
import os
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any

from torchward.findings.text import shell_path
from torchward.record.messages import notice
from torchward.resume.files import open_files, posix, scope, scratch, wandb_runs
from torchward.resume.files.hooks.install import install_hooks
from torchward.resume.files.hooks.state import changing, current_overlay, state
from torchward.resume.files.hooks.writes import end_change, follow_phase, intercept_open, is_held_back
from torchward.resume.files.journal import FOLDER, FileHistory, FileJournal, Record, fingerprint
from torchward.resume.files.overlay import CatchUpPhase, Overlay, delete
from torchward.resume.files.rollback import RealFiles, install, roll_back
from torchward.storage import places, syscalls
from torchward.storage.buckets import can_append
from torchward.storage.locations import is_url
from torchward.storage.sync import write_all

Captured = dict[str, Any]

_HELD = "held-"
_ROOT_VARIABLE = "_TORCHWARD_RESUME_ROOT"
_CLOCK_TICK_SECONDS = 0.02  # Files get their times from a coarser clock.
_SMALL_FOLDER_BYTES = 1 << 20
_QUIET_SECONDS, _LONGEST_WAIT_SECONDS = 0.05, 1.0
_MOST_FILES_CHECKED, _MOST_FILES_NAMED = 20_000, 5


class CannotContinueFile(Exception):
    """A file that was open at the snapshot cannot be continued by another process."""


@dataclass
class _Launch:
    journal: FileJournal
    pid: int
    began: float
    overlay: Overlay | None = None
    loop_began: float = 0.0


_launch: _Launch


def unguarded() -> AbstractContextManager[None]:
    """Return a context manager inside which this thread's file operations are neither held back nor recorded."""
    return scope.unguarded


def start(
    folder: str,
    attempt: str,
    catching_up: bool,
    captured: Captured | None = None,
    *,
    open_hook: Any,
    when_imported: Callable[[str, Callable[[Any], None]], None],
) -> None:
    """Begin to record this process's file operations, or to hold them back. Call it before any of the user's code.

    Args:
        folder: The folder or URL of `--resume`.
        attempt: An id that all processes of this launch share.
        catching_up: Whether to hold back writes until some process of the launch calls `accept`.
        captured: What `capture` returned for the snapshot, if that is known so early.
        open_hook: The module `guard.open_hook`.
        when_imported: The function of that name in `guard.imports`.
    """
    global _launch
    home = _home(folder)
    scope.root = os.environ.setdefault(_ROOT_VARIABLE, os.path.join(os.getcwd(), ""))
    scope.ignored_paths.update({home, os.path.join(os.path.realpath(places.state_folder()), "runs")})
    if not is_url(folder):
        scope.ignored_paths.add(os.path.realpath(folder))
    scope.private_folders = tuple(f"{os.path.realpath(place)}/" for place in places.for_safety())
    journal = FileJournal(home)
    _launch = _Launch(journal, os.getpid(), time.time())
    attempt += f"-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if catching_up:
        overlay = _launch.overlay = Overlay(os.path.join(home, _HELD + attempt))
        state.overlay, state.aliases, state.resolved = overlay, overlay.aliases, overlay.resolved
        state.on_release = _release
        _advance(CatchUpPhase.SET_UP, captured)
        current_overlay()
    else:
        earlier = functools.cache(functools.partial(journal.read, before_attempt=attempt))
        state.journal = journal
        state.already_made = lambda path: not journal.loop_thread and earlier().created.pop(path, False) is not False
        journal.add("attempt", attempt)
    open_hook.intercept(intercept_open, is_held_back)
    install_hooks(open_hook.imitating, when_imported)
    when_imported("wandb", functools.partial(wandb_runs.install, journal=journal))
    atexit.register(_at_exit)


def node_name() -> str:
    return os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID") or "0"


def _home(folder: str) -> str:
    """Each node has a journal of its own, since appends to one file from several are not atomic on NFS."""
    if is_url(folder) or not (os.path.isdir(os.path.join(folder, "files")) or can_append(folder)):
        folder = os.path.join(places.state_folder(), "resume", hashlib.sha256(folder.encode()).hexdigest()[:16])
    node = node_name()
    return os.path.join(os.path.realpath(folder), "files", *([] if node == "0" else [f"node-{node}"]))


def loop_started(captured: Captured | None = None) -> None:
    """End the set-up. From now on a resumed job sees its own outputs, as they were at the snapshot `captured`."""
    if _launch.journal.loop_thread is None:
        _launch.journal.loop_thread = threading.get_ident()
        _launch.loop_began = time.time() - _CLOCK_TICK_SECONDS
        if captured is not None and state.overlay is not None:
            flush()
            _advance(CatchUpPhase.SKIPPING, captured)
            with scope.unguarded:
                scratch.restore(_launch.journal, captured.get("scratch", {}))


def flush() -> None:
    """Write out what the job has buffered or, as TensorBoard does, handed to another thread to write."""
    began, thread = time.monotonic(), threading.get_ident()
    for other in state.last_write.keys() - {alive.ident for alive in threading.enumerate()}:
        del state.last_write[other]
    while others := [moment for other, moment in list(state.last_write.items()) if other != thread]:
        now = time.monotonic()
        if now > max(began, *others) + _QUIET_SECONDS or now > began + _LONGEST_WAIT_SECONDS:
            break
        time.sleep(_QUIET_SECONDS / 5)
    for file in open_files.all_open():
        file.flush()


def capture() -> Captured:
    """Return what a resume from this moment needs to know about the files, as values that JSON can hold."""
    flush()
    with scope.unguarded:
        state.resolved.clear()
        files = open_files.all_open()
        for file in files:
            end_change(file)
        archives = sorted({file.path for file in files if file.is_archive})
        for path in archives:
            notice(f"{_cannot_continue(path)} A resume from a snapshot that is taken while it is open is refused.")
        mark = "" if state.overlay else _launch.journal.mark_snapshot()
        _record_mapped_files()
        return {
            "journal": mark,
            "scratch": scratch.capture(_launch.journal, _launch.loop_began) if mark else {},
            "time": time.time(),
            "logs": _log_files(),
            "open": {scope.portable(file.path): file.capture() for file in files},
            "archives": archives,
            "wandb": wandb_runs.capture(),
        }


def _cannot_continue(path: str) -> str:
    return f"The job keeps the archive {_shown(path)} open while it trains, and another process cannot continue it."


def reached_snapshot(captured: Captured) -> None:
    """Drop what the job wrote while it caught up, and hold back the writes of the replay.

    Raises:
        CannotContinueFile: A zip, tar, bz2 or xz file was being written at the snapshot, or a temporary file is lost.
    """
    if captured["archives"]:
        raise CannotContinueFile(_cannot_continue(captured["archives"][0]))
    loop_started()
    flush()
    _advance(CatchUpPhase.REPLAY, captured)
    with scope.unguarded:
        if lost := scratch.restore(_launch.journal, captured.get("scratch", {})):
            raise CannotContinueFile(f"There is no copy of what the job had written to {_listed(lost)}.")
    for file in open_files.all_open():
        file.restore(captured["open"].get(scope.portable(file.path), {}))
    wandb_runs.reached_snapshot()
    if state.overlay is not None:
        state.journal = FileJournal(os.path.join(state.overlay.folder, "replay"))
        with scope.unguarded, state.overlay.locked():
            for span, _, path in _mapped_files():
                if state.overlay.exists(path):
                    state.mappable[location := state.overlay.writable(path)] = path
                    open_files.map_again(*span, location)
            _record_mapped_files()


def _advance(phase: CatchUpPhase, captured: Captured | None) -> None:
    """Start the view afresh from the files as they were at the snapshot, unless another process already has."""
    if (overlay := state.overlay) is None:
        return
    wandb_runs.will_resume(captured["wandb"] if captured else {})
    with scope.unguarded, overlay.locked():
        if overlay.phase < phase:
            since = _launch.journal.offset_of(captured["journal"]) if captured else None
            history = _launch.journal.read(since)
            for killed in _earlier_overlays(overlay) if phase == CatchUpPhase.SET_UP else ():
                if killed.phase < CatchUpPhase.REFUSED:
                    killed.enter(CatchUpPhase.REFUSED)
            for path in reversed(overlay.new):
                if path in history.removed:  # The job has made it again, but had since deleted it.
                    delete(path)
            overlay.enter(phase)
            if since is not None:
                overlay.log("gone", sorted(roll_back(overlay, _launch.journal, history.recent, since)))
            if phase < CatchUpPhase.REPLAY:
                is_set_up = phase == CatchUpPhase.SET_UP
                hidden, sites = (_outputs(history), _unique_sites(history)) if is_set_up else ([], {})
                elsewhere = sorted(_outputs_of_other_nodes()) if is_set_up else []
                overlay.log("history", hidden + elsewhere, [*history.created, *elsewhere], sites)
        state.already_gone = overlay.gone
        for file in open_files.all_open():
            follow_phase(file)


def _earlier_overlays(overlay: Overlay) -> Iterator[Overlay]:
    for name in os.listdir(_launch.journal.folder):
        if name.startswith(_HELD) and (folder := os.path.join(_launch.journal.folder, name)) != overlay.folder:
            (earlier := Overlay(folder)).refresh()
            yield earlier


def _outputs(history: FileHistory) -> list[str]:
    """Return what the job created, apart from what may be a cache or a download that its set-up looks for."""
    outputs = {path for path in history.outputs if path in history.created}
    for path in list(outputs):
        while (path := os.path.dirname(path)) in history.created and path not in outputs:
            outputs.add(path)
    small: set[str] = set()
    for folder in history.created.keys() - outputs:
        parent = os.path.dirname(folder)
        if (parent in outputs or parent not in history.created) and os.path.isdir(folder):
            small.update(_small_tree(folder, history.created))
    return sorted(outputs | small)


def _outputs_of_other_nodes() -> Iterator[str]:
    """Yield what their training loops created. If only some ranks found a checkpoint, they would wait for the rest.

    What their set-up created stays in view, since this node would not see them create it again.
    """
    own = _launch.journal.folder
    first = own if node_name() == "0" else os.path.dirname(own)
    for folder in {first, *glob.glob(os.path.join(glob.escape(first), "node-*"))} - {own}:
        history = FileJournal(folder).read()
        yield from (path for path in history.outputs if history.created.get(path, 0) is None)


def _small_tree(folder: str, created: Collection[str]) -> list[str]:
    """Return the folders of a tree that holds only the job's own small files, such as its configuration."""
    folders, size = [], 0
    for parent, _, names in os.walk(folder):
        folders.append(parent)
        for path in (os.path.join(parent, name) for name in names):
            if path not in created or (size := size + os.lstat(path).st_size) > _SMALL_FOLDER_BYTES:
                return []
    return folders


def _unique_sites(history: FileHistory) -> dict[int, str]:
    created = {path: site for path, site in history.created.items() if site and path not in history.removed}
    uses = Counter(created.values())
    return {site: path for path, site in created.items() if uses[site] == 1 and os.path.lexists(path)}


def accept(captured: Captured) -> None:
    """Roll the files back to the snapshot, make the writes of the replay real, and let later writes through."""
    flush()
    with scope.unguarded:
        if (overlay := state.overlay) is not None:
            with overlay.locked():
                if overlay.phase < CatchUpPhase.REFUSED:
                    _make_real(overlay, captured)
                current_overlay()
    wandb_runs.accept(_launch.journal)


def _make_real(overlay: Overlay, captured: Captured) -> None:
    journal, since = _launch.journal, _launch.journal.offset_of(captured["journal"])
    history = journal.read(since)
    replayed = FileJournal(os.path.join(overlay.folder, "replay")).read(0).recent
    sources = {path: _replayed_contents(overlay, path) for path in replayed}
    for path in reversed(overlay.new):
        if path in replayed and (os.path.isdir(path) or sources[path] != path):  # It is made again below, if at all.
            delete(path)
    others = _changed_by_others(history, captured["time"], overlay.new, captured.get("logs", ()))
    disk = RealFiles(os.path.join(journal.folder, "rolled-back", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))
    left = roll_back(disk, journal, history.recent, since)
    journal.mark_snapshot()
    state.journal = journal
    deleted = sorted((path for path in replayed if not sources[path]), reverse=True)
    for path in [*deleted, *sorted(replayed.keys() - deleted)]:
        _redo(path, sources[path], replayed[path])
    _map_real_files()
    overlay.enter(CatchUpPhase.ACCEPTED)

    for earlier_launch in _earlier_overlays(overlay):
        for path in earlier_launch.aliases.keys() - overlay.aliases.keys():
            _remove_alias(path)
        shutil.rmtree(earlier_launch.folder, ignore_errors=True)
    for path, earlier in overlay.aliases.items():
        if os.path.dirname(path) not in overlay.aliases.values():
            notice(f"The job goes on writing to {_shown(earlier)}. Until it ends, {_shown(path)} is a link to that.")
    if os.path.isdir(disk.kept):
        notice(f"What the job had written after the snapshot is rolled back, and kept in {_shown(disk.kept)}.")
    if left := {path for path in left - replayed.keys() if os.path.lexists(path)}:
        reason = "being large, written in the background or changed by another program"
        notice(f"Not rolled back to the snapshot, {reason}: {_listed(left)}.")
    if others:
        notice(f"Changed since the snapshot, but not through Python's file API, so not rolled back: {_listed(others)}.")


def _replayed_contents(overlay: Overlay, path: str) -> str:
    """Return where the contents of `path` are, safe from the rollback, or `FOLDER`, or "" if it has been deleted."""
    location = overlay.locate(path)
    if (found := fingerprint(location)) in (None, FOLDER):
        return FOLDER if found else ""
    if location == path or overlay.is_disposable(location):
        return location
    return shutil.copy2(location, overlay.new_copy(), follow_symlinks=False)


def _redo(path: str, source: str, records: list[Record]) -> None:
    journal = _launch.journal
    only_appends = all(record[4] for record in records if record[0] == "change")
    if source not in ("", FOLDER, path) and only_appends and os.path.isfile(path):
        with open(source, "rb") as held, open(path, "ab", 0) as file:
            for _, _, offset, length, *_ in (record for record in records if record[0] == "append"):
                data = memoryview(posix.pread(held.fileno(), length, offset))
                journal.append(path, os.fstat(file.fileno()).st_size, data)
                write_all(file.fileno(), data)
    elif source != path:
        with changing([path]):
            if not source or (source == FOLDER) != (fingerprint(path) == FOLDER):
                delete(path)
            if source == FOLDER:
                syscalls.makedirs(path, exist_ok=True)
            elif source:
                syscalls.makedirs(os.path.dirname(path), exist_ok=True)
                install(source, path)


def _release() -> None:
    """Let this process's writes through, now that one of the launch has accepted."""
    overlay, state.overlay, state.journal = state.overlay, None, _launch.journal
    if overlay is None:
        return
    with scope.unguarded:
        state.already_gone = overlay.gone
        for file in open_files.all_open():
            if not os.path.exists(file.path):
                syscalls.makedirs(os.path.dirname(file.path), exist_ok=True)
                file.copy_to(file.path)
            file.point_at(file.path)
            file.is_changing = False
        _map_real_files()


def _mapped_files() -> list[tuple[tuple[int, int, int], str, str]]:
    """Return each memory map of one of the job's files: its span, the file that is mapped, and the job's path."""
    mappings = open_files.shared_mappings() if state.mappable else []
    return [
        (mapping[:3], mapping[3], state.mappable[mapping[3]]) for mapping in mappings if mapping[3] in state.mappable
    ]


def _record_mapped_files() -> None:
    """No hook sees a write to a memory map, so its file counts as changing from now on."""
    if state.journal is not None:
        for path in {path for _, _, path in _mapped_files()}:
            state.journal.before_change(path)


def _map_real_files() -> None:
    for span, location, path in _mapped_files():
        if location != path:
            if not os.path.exists(path) and os.path.exists(location):
                install(location, path)
            state.mappable[path] = path
            open_files.map_again(*span, path)
    _record_mapped_files()


def refuse() -> None:
    """Drop all that was held back, and delete what this launch has created. Any later write of the job fails."""
    if (overlay := state.overlay) is not None:
        state.journal = None
        wandb_runs.refuse()
        with scope.unguarded, overlay.locked():
            if overlay.phase < CatchUpPhase.REFUSED:
                overlay.enter(CatchUpPhase.REFUSED)
                with suppress(OSError):
                    syscalls.rmdir(_launch.journal.folder)
                if others := _changed_by_others(_launch.journal.read(), _launch.began, ()):
                    notice(f"Changed while the job caught up, but not through Python's file API: {_listed(others)}.")


def _changed_by_others(
    history: FileHistory, since: float, known: Collection[str], earlier_logs: Collection[int] = ()
) -> list[str]:
    """Return the files near the job's own that a C library, a subprocess or another job has changed."""
    logs = {*earlier_logs, *_log_files()}
    pending = [os.getcwd(), *{os.path.dirname(path) for path in history.outputs}]
    seen, checked = set(pending), 0
    changed: list[str] = []
    for folder in pending:
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if (checked := checked + 1) > _MOST_FILES_CHECKED:
                    return changed
                path = entry.path
                if entry.name.startswith(".") or entry.name == "wandb" or path in seen or scope.is_ignored(path):
                    continue
                seen.add(path)
                if entry.is_dir(follow_symlinks=False):
                    pending.append(path)
                elif entry.is_file(follow_symlinks=False) and (info := entry.stat()).st_mtime > since:
                    is_log = info.st_ino in logs
                    if not (is_log or path in history.recent or path in known or path.endswith(".py")):
                        changed.append(path)
    return changed


def _log_files() -> list[int]:
    """Return the inode numbers of the files that take the output of this process and of `run`."""
    inodes = []
    for descriptor in itertools.product((os.getpid(), os.getppid()), (1, 2)):
        with suppress(OSError):
            if os.path.isfile(path := "/proc/{}/fd/{}".format(*descriptor)):
                inodes.append(os.stat(path).st_ino)
    return inodes


def _at_exit() -> None:
    """Buffers are flushed now, since nothing can be recorded once the interpreter shuts down."""
    if os.getpid() != _launch.pid:
        return
    for file in open_files.all_open():
        file.flush()
    with scope.unguarded:
        for file in open_files.all_open():
            end_change(file)
        for path in _launch.overlay.own_aliases if _launch.overlay else ():
            _remove_alias(path)


def _remove_alias(path: str) -> None:
    if os.path.islink(path):
        delete(path)


def _shown(path: str) -> str:
    return shell_path(path.removeprefix(os.path.join(os.getcwd(), "")))


def _listed(paths: Iterable[str]) -> str:
    names = [_shown(path) for path in sorted(paths)]
    more = f" and {len(names) - _MOST_FILES_NAMED} more" if len(names) > _MOST_FILES_NAMED else ""
    return ", ".join(names[:_MOST_FILES_NAMED]) + more
