"""Saves that the tests make inside the guest. A version's every number is that version, so a mixture shows."""

import ctypes
import itertools
import multiprocessing
import os
import shutil
import subprocess
import traceback
from pathlib import Path

import torch

import torchward
import torchward.checkpoint.checkpoints
import torchward.guard.saves.files

SAVED_VERSIONS = "/run/saved-versions"
_CAP_SYS_RESOURCE = 24  # It lets root exceed a quota.


def _through_open(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


_WRITERS = {
    "torch.save": lambda state, path: torch.save(state, path),
    "open": _through_open,
    "torchward.save": torchward.save,
    "Checkpoints": lambda state, path: torchward.Checkpoints(path.parent, keep=1).save(state["version"], state),
    "unguarded": torch.save,
}


def _save(writer, folder, version, size):
    if writer in ("torch.save", "open"):
        torchward.protect()
    _WRITERS[writer](
        {"version": version, "data": torch.full([size], version % 256, dtype=torch.uint8)}, folder / "a.pt"
    )


def version_in(path):
    """Return the version that a file holds, or None if it is damaged."""
    try:
        state = torchward.load(path)
    except torchward.DamagedCheckpoint:
        return None
    return state["version"] if (state["data"] == state["version"] % 256).all() else None


def overwrite(writer, disk, old_size, new_size, room_elsewhere):
    """Save version 1 and then 2. Return the second's error, and the version in each file that the disk then holds."""
    folder, stored = Path("/mnt", disk, "job"), Path("/mnt/stored", disk, "job")
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    libc = ctypes.CDLL(None)
    assert libc.unshare(0x20000) == 0  # CLONE_NEWNS
    for place in ("/var/tmp", "/dev/shm"):
        size = "64m" if room_elsewhere else "64k"
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", place], check=True)
    os.environ["XDG_STATE_HOME"] = "/var/tmp"
    kept = [0xFFFFFFFF & ~(1 << _CAP_SYS_RESOURCE)] * 2
    assert libc.capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)(*kept)) == 0
    _save(writer, folder, 1, old_size)
    error = None
    try:
        _save(writer, folder, 2, new_size)
    except Exception:
        error = traceback.format_exc()
    files = [path for path in sorted(stored.iterdir()) if not path.name.startswith(".nfs")]  # Those are being deleted.
    return error, [version_in(path) for path in files if path.stat().st_size > 1000]


def start_saving(writer, folder):
    """Start a process that saves one version after another, and notes each when its save has returned."""
    Path(SAVED_VERSIONS).write_text("")
    Path(folder).mkdir()
    os.sync()
    (saver := multiprocessing.get_context("fork").Process(target=_keep_saving, args=(writer, folder))).start()
    return saver.pid


def _keep_saving(writer, folder):
    with open(SAVED_VERSIONS, "a") as saved:
        for version in itertools.count(1):
            _save(writer, Path(folder), version, 2_000_000)
            print(version, file=saved, flush=True)
