"""Keeping a checkpoint that the script is about to destroy by mistake.

That is a damaged file whose error the script caught, or the work of an earlier attempt that a restart did not resume
from. An audit hook, installed only in those cases, sees every way in which Python can overwrite or delete it.
"""

import functools
import json
import os
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchward.guard.imports import when_imported
from torchward.guard.safety import contained
from torchward.host.disks.mounts import is_within
from torchward.record import channel, events
from torchward.record.messages import notice

EARLIER_VARIABLE = "_TORCHWARD_EARLIER"
"""Set by `run` for a restart. JSON: `read`, the earlier checkpoints, and `keep`, the newest with their mtimes."""

_EVENTS = frozenset({"open", "os.rename", "os.remove", "os.truncate", "shutil.rmtree"})

_kept: dict[str, tuple[int, Callable[[str], object]]] = {}  # By real path: its mtime, and how to tell of the copy.
_earlier: set[str] = set()
_thread = threading.local()


def keep_when_overwritten(path: str, reason: str) -> None:
    """Set a copy of `path` aside before this process replaces or deletes it. `reason` completes "because ..."."""
    real = os.path.realpath(path)
    _kept[real] = os.stat(real).st_mtime_ns, lambda copy: notice(f"{path} is kept as {copy}, because {reason}.")
    _install()


def watch_earlier_attempt() -> None:
    """In a restarted job, keep the newest earlier checkpoints unless the job reads an earlier one."""
    if setting := os.environ.get(EARLIER_VARIABLE):
        earlier = json.loads(setting)
        _earlier.update(earlier["read"])
        for path, modified in earlier["keep"].items():
            _kept[path] = modified, functools.partial(_tell_run, path)
        _install()
        when_imported("safetensors.torch", _audit_safetensors)


def _audit_safetensors(module: Any) -> None:
    """safetensors opens files from Rust, which raises no audit event."""
    original = module.safe_open

    def safe_open(filename: Any, *args: Any, **options: Any) -> Any:
        with suppress(OSError, TypeError):
            os.close(os.open(filename, os.O_RDONLY))
        return original(filename, *args, **options)

    module.safe_open = safe_open


def _tell_run(path: str, copy: str) -> None:
    channel.send(events.EarlierCheckpointKept(path, copy))


@functools.cache
def _install() -> None:
    kept, earlier, audited = _kept, _earlier, _EVENTS

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event in audited and (kept or earlier) and not isinstance(args[0], int) and not vars(_thread):
            _thread.busy = True
            try:
                with contained("keeping a checkpoint that is overwritten"):
                    _on_event(event, args)
            finally:
                del _thread.busy

    sys.addaudithook(hook)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR):
        if _earlier and _is_the_jobs_own_read() and _is_earlier(os.fsdecode(args[0])):
            for path in _earlier:
                _kept.pop(path, None)
            _earlier.clear()
            channel.send(events.EarlierCheckpointRead())
        return
    if event == "open" and os.path.isdir(args[0]):  # `O_TMPFILE`.
        return
    if event == "os.rename":
        _keep(args[1], in_place=False)
    _keep(args[0], in_place=event not in ("os.remove", "shutil.rmtree"))  # A file that is renamed can still be written.


def _keep(victim: Any, *, in_place: bool) -> None:
    parent, name = os.path.split(os.fsdecode(victim).rstrip(os.sep))
    real = os.path.realpath(os.path.join(parent, name)) if in_place else os.path.join(os.path.realpath(parent), name)
    for path in [path for path in _kept if is_within(path, real) or is_within(real, path)]:
        modified, tell = _kept.pop(path)
        _earlier.discard(path)
        if os.path.isdir(path) or (os.path.exists(path) and os.stat(path).st_mtime_ns == modified):
            from torchward.storage.quarantine import keep_copy

            beside = path if is_within(real, path) else real  # Not inside a folder that is being deleted.
            named_after = os.path.join(os.path.dirname(beside), os.path.basename(path))
            tell(keep_copy(path, named_after=named_after, independent=in_place or os.path.isdir(path)))


def _is_earlier(path: str) -> bool:
    names = {os.path.basename(earlier) for earlier in _earlier}
    if names.isdisjoint(path.split(os.sep)) and not os.path.islink(path):
        return False
    real = os.path.realpath(path)
    return os.path.isfile(real) and any(is_within(real, earlier) for earlier in _earlier)


def _is_the_jobs_own_read() -> bool:
    """torchward reads a file in order to back it up, and `shutil` to copy it. Neither is a resume."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name != "open")
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    caller = next((name for name in modules if name != __name__), "")
    backs_up = (
        caller.startswith(("torchward.storage.files.commit", "torchward.guard.recovery")) or "open_hook" in caller
    )
    return not backs_up and caller != "shutil"
