"""Lightning, under both of its package names. Tested on 2.5 and 2.6.

Without the guard, it writes to `TMPDIR` and then moves the file, which is not atomic across file systems. It also
swallows `PermissionError`.
"""

import functools
import io
import os
import sys
from typing import Any

import torch

from torchward.guard.safety import contained, require_parameters
from torchward.guard.saves.files import save_bytes
from torchward.record.messages import warn
from torchward.storage.failure import WriteError

_WRITER = "Lightning's checkpoints"


def install(torch_io: Any) -> None:
    original = torch_io._atomic_save
    require_parameters(original, "checkpoint", "filepath")
    cloud_io: Any = sys.modules[original.__module__]
    swallows = "PermissionError" in original.__code__.co_names

    @functools.wraps(original)
    def atomic_save(checkpoint: object, filepath: Any, *args: Any, **options: Any) -> None:
        path = None
        if not args and not options:
            with contained(_WRITER):
                path = _local_path(cloud_io.fsspec, filepath)
        if path is None:
            original(checkpoint, filepath, *args, **options)
            return
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        try:
            # `last.ckpt` may be a link to another checkpoint, which must not be overwritten through it.
            save_bytes(_WRITER, path, buffer.getvalue(), replaces_links=True)
        except PermissionError as error:
            if not swallows:
                raise
            _report_swallowed(path, error)

    torch_io._atomic_save = cloud_io._atomic_save = atomic_save


def _local_path(fsspec: Any, filepath: object) -> str | None:
    if "://" in str(filepath) and not str(filepath).startswith("file://"):
        return None
    filesystem, path = fsspec.core.url_to_fs(str(filepath))
    return str(path) if type(filesystem).__name__ == "LocalFileSystem" else None


def _report_swallowed(path: str, error: PermissionError) -> None:
    """Let the job go on, as Lightning does, but warn that nothing was saved."""
    with contained(_WRITER):
        failure = WriteError.of(error)
        failure.details.append("Lightning hides this error: the job goes on, and saves nothing.")
        if (finding := failure.describe(path)) is not None:
            warn(finding, f"swallowed in {os.path.dirname(path)}")
