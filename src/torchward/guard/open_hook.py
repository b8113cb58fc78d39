"""The wrappers around `open` and the common serializers, which protect files that a script writes by itself.

`boot/sitecustomize.py` loads this file by its path into every Python process of a job, and every `open` passes through
it. So it imports next to nothing, and hands over to `saves.script_files` only for an overwrite or after a failure.
"""

import _thread
import builtins
import io
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# For each module, its functions that write one whole file, with the position and name of the file's argument.
SERIALIZERS = {
    "pickle": {"dump": (1, "file")},
    "json": {"dump": (1, "fp")},
    "shutil": {"copyfile": (1, "dst")},
    "numpy": {"save": (0, "file"), "savez": (0, "file"), "savez_compressed": (0, "file")},
    "joblib": {"dump": (1, "filename")},
    "cloudpickle": {"dump": (1, "file")},
    "dill": {"dump": (1, "file")},
    "stable_baselines3.common.save_util": {"save_to_zip_file": (0, "save_path"), "save_to_pkl": (0, "path")},
}

_TRUNCATING = frozenset({"w", "wt", "w+", "w+t", "wt+", "wb", "w+b", "wb+", "bw"})
_SNIFF_BYTES = 1 << 16


class _Thread(_thread._local):
    guard_new_files: object = False
    """True while a checkpoint folder is saved, and while a failed serializer is called again."""

    files: "list[Any] | None" = None
    """While a serializer runs, the guarded files that it writes."""

    import_module: "Any" = None


# This file can be loaded twice, by path and by name, and both copies have to share their state.
thread: _Thread = vars(sys).setdefault("_torchward_open_hook", _Thread())


class _Builtin(staticmethod):  # type: ignore[type-arg]
    """Like the built-in function that it replaces, it is pickled by name and does not bind as a method."""

    def __reduce__(self) -> str:
        return self.__name__


def install(imports: "Any") -> None:
    """Replace `open`, and each serializer as soon as it is imported. `imports` is the module `guard.imports`."""
    if thread.import_module is not None:
        return
    type(thread).import_module = staticmethod(imports.import_uninterrupted)
    builtins.open = io.open = _imitating(io.open, _guard_open(io.open), "io")
    for name in SERIALIZERS:
        imports.when_imported(name, _guard_serializers)


def _imitating(original: "Any", wrapper: "Any", module: str) -> "Any":
    wrapper.__name__ = wrapper.__qualname__ = original.__name__
    wrapper.__doc__, wrapper.__module__, wrapper.__wrapped__ = original.__doc__, module, original
    return _Builtin(wrapper) if type(original) is type(len) else wrapper


def _script_files() -> "Any":
    return thread.import_module("torchward.guard.saves.script_files")


def _guard_open(original: "Any") -> "Any":
    # Globals are gone when the interpreter shuts down, and finalizers still open files.
    truncating, access, state, is_finalizing = _TRUNCATING, os.access, thread, sys.is_finalizing

    def open(file: "Any", mode: str = "r", *args: "Any", **options: "Any") -> "Any":
        try:
            if mode in truncating and not is_finalizing():
                try:
                    guard: Any = state.guard_new_files or (access(file, 0) and _is_worth_a_backup(original, file, mode))
                    guard = guard and _script_files().open_guarded
                except (TypeError, ValueError, ImportError, SyntaxError, AttributeError):  # A descriptor, or no import.
                    guard = None
                if guard and (guarded := guard(original, file, mode, *args, **options)) is not None:
                    return guarded
            return original(file, mode, *args, **options)
        except BaseException as error:
            error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]  # Hide this frame.
            raise

    return open


def _is_worth_a_backup(open: "Any", file: "Any", mode: str) -> bool:
    """A log, a table or a lock file is left alone. In text mode, only a single JSON document may be a checkpoint."""
    try:
        if not os.path.isfile(file) or not os.path.getsize(file):
            return False
        if "b" in mode or thread.files is not None:
            return True
        with open(file, "rb", 0) as old:
            head = old.read(_SNIFF_BYTES).lstrip()
            old.seek(max(0, old.seek(0, 2) - 64))
            ends = head[:1] + old.read().rstrip()[-1:]
    except OSError:
        return False
    return ends in (b"{}", b"[]") and b"}\n{" not in head and b"]\n[" not in head


def _guard_serializers(module: "Any") -> None:
    for name, (position, keyword) in SERIALIZERS.get(module.__name__, {}).items():
        if callable(original := vars(module).get(name)):
            setattr(module, name, _imitating(original, _guard_serializer(original, position, keyword), module.__name__))


def _guard_serializer(original: "Any", position: int, keyword: str) -> "Any":
    call, is_finalizing = call_serializer, sys.is_finalizing

    def serializer(*args: "Any", **options: "Any") -> "Any":
        if is_finalizing() or (position >= len(args) and keyword not in options):
            return original(*args, **options)
        if position >= len(args):
            return call(lambda file: original(*args, **{**options, keyword: file}), options[keyword], keyword != "dst")
        before, after = args[:position], args[position + 1 :]
        return call(lambda file: original(*before, file, *after, **options), args[position], keyword != "dst")

    return serializer


def call_serializer(write: "Callable[[Any], Any]", file: "Any", rescue: bool = True) -> "Any":
    """Return `write(file)`, which serializes to a path or a file object. With `rescue`, a failure leaves a copy."""
    raw, repeatable = file, isinstance(file, (str, os.PathLike))
    if not repeatable:
        try:
            buffer = file.buffer if type(file) is io.TextIOWrapper else file
            raw = buffer.raw if type(buffer) in (io.BufferedWriter, io.BufferedRandom) else buffer
            repeatable = type(file) is io.BufferedWriter and not file.tell()
        except (OSError, ValueError):  # A pipe, or a closed file.
            pass
    outer, files = thread.files, _Files()
    thread.files, files.rescue = files, rescue
    try:
        if hasattr(type(raw), "join_serializer"):
            return raw.join_serializer(write, file)
        try:
            return write(file)
        except (OSError, RuntimeError) as error:
            if files or outer is not None or not repeatable or not _script_files().is_full_disk(error, file):
                raise
        return _script_files().repeat(write, file)
    finally:
        thread.files = outer


class _Files(list):  # type: ignore[type-arg]
    rescue = True
