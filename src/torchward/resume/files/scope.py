"""Which file operations are the job's own, as opposed to torchward's or those of a library's cache."""

import os
import sys
import threading
import zlib
from types import FrameType

# These pass on another module's request, so the module that called them decides.
_PLUMBING = sys.stdlib_module_names | {"torchward", "fsspec"}
_COMPILER_WRAPPERS = ("torch._dynamo.", "torch._compile.")  # The guard's `torch.save` runs inside these.
_CACHES = tuple(
    f"{module}."
    for module in (
        *("datasets.arrow_writer", "datasets.builder", "datasets.download", "datasets.load", "datasets.utils"),
        *("filelock", "huggingface_hub._local_folder", "huggingface_hub.file_download", "huggingface_hub.utils"),
        *("matplotlib.font_manager", "numba", "tiktoken", "transformers.dynamic_module_utils", "triton", "wandb"),
        "submitit.core",  # It rewrites its job's pickle after the last snapshot, for the next start to read.
        *("torch._functorch", "torch._inductor", "torch.distributed.elastic", "torch.hub"),
        *("torch.utils.cpp_extension", "torch.utils.file_baton", "torchaudio.datasets", "torchvision.datasets"),
        *(
            "torchward.guard.keep",
            "torchward.guard.recovery",
            "torchward.storage.buckets",
            "torchward.storage.files.backup",
            "torchward.storage.journal",
        ),
    )
)
_SYSTEM = ("/dev/", "/proc/", "/sys/")

ignored_paths: set[str] = set()
"""The resume folder, and the scratch files and folders that `tempfile` has made."""

private_folders: tuple[str, ...] = ()

root = "/"
"""The folder in which the job was started, with a final slash."""


class _Unguarded(threading.local):
    """While a thread is inside this context manager, its file operations are neither held back nor recorded."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


unguarded = _Unguarded()


def is_ignored(path: str) -> bool:
    """Whether an absolute path is never one of the job's files. A lock only works on the real file."""
    if path.startswith(_SYSTEM) and not path.startswith("/dev/shm/"):
        return True
    if path.endswith(".lock") or "/__pycache__" in path:
        return True
    while path and path not in ignored_paths:
        path = path.rpartition("/")[0]
    return bool(path)


def is_private(path: str) -> bool:
    """Whether this is one of a save's temporary files or safety copies. Those are held back, but not journaled."""
    return "/.torchward-" in path or path.startswith(private_folders)


def portable(path: str) -> str:
    """Return `path` as it is stored. A job that is resumed in a copy of its folder must not roll back the original."""
    return path.removeprefix(root)


def caller() -> FrameType | None:
    """Return the frame that asked for the current file operation, or None if a library is filling its cache."""
    frame = sys._getframe(1)
    while True:
        module = f"{frame.f_globals.get('__name__')}."
        if module.startswith(_CACHES):
            return None
        is_plumbing = module.partition(".")[0] in _PLUMBING or module.startswith(_COMPILER_WRAPPERS)
        if not is_plumbing or frame.f_back is None:
            return frame
        frame = frame.f_back


def direct_caller() -> FrameType:
    """Return the nearest frame outside torchward."""
    frame = sys._getframe(1)
    while str(frame.f_globals.get("__name__")).lstrip("_").startswith("torchward") and frame.f_back is not None:
        frame = frame.f_back
    return frame


def is_from_tempfile() -> bool:
    return direct_caller().f_globals.get("__name__") == "tempfile"


def call_site(path: str) -> int:
    """Identify the statement that is creating `path`, in a way that does not depend on the file's name."""
    frame = caller() or direct_caller()
    place = (
        portable(frame.f_code.co_filename),
        frame.f_lineno,
        os.path.dirname(portable(path)),
        sys.argv,
        os.environ.get("RANK"),
    )
    return zlib.crc32(ascii(place).encode())
