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

_CREATE = os.O_CREAT | os.O_EXCL | os.O_TRUNC | getattr(os, "O_BINARY", 0)
_TRUNCATING = {  # Each mode that empties a file, with the flags that create a new one in that mode.
    mode: _CREATE | (os.O_RDWR if "+" in mode else os.O_WRONLY)
    for mode in ("w", "wt", "w+", "w+t", "wt+", "wb", "w+b", "wb+", "bw")
}
_SNIFF_BYTES = 1 << 16
_F_OFD_GETLK = 36


class _Thread(_thread._local):
    guard_new_files: object = False
    """True while a checkpoint folder is saved, and while a failed serializer is called again."""

    files: "list[Any] | None" = None
    """While a serializer runs, the guarded files that it writes."""

    open_stream: "Any" = None
    """Set by `stdio`, to open `/dev/stdout` and the like as the file that is behind `run`'s pipe."""

    import_module: "Any" = None

    left_open: "dict[tuple[int, int], io.FileIO]" = {}  # noqa: RUF012
    """See `close_old`. All threads share it."""

    intercept: "Any" = None
    is_held_back: "Any" = staticmethod(lambda path: False)
    """See `intercept` for both."""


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
    builtins.open = io.open = imitating(io.open, _guard_open(io.open), "io")
    if accessor := getattr(sys.modules.get("pathlib"), "_NormalAccessor", None):  # Python 3.10's holds on to `open`.
        accessor.open = io.open
    for name in SERIALIZERS:
        imports.when_imported(name, _guard_serializers)


def intercept(handler: "Callable[..., Any]", is_held_back: "Callable[[str], bool]") -> None:
    """For `--resume`: offer each call of `open` to `handler`, which gets all arguments and returns the file or None.

    `is_held_back` tells the guard that it must not leave the save of a path to a library's own writer.
    """
    type(thread).intercept, type(thread).is_held_back = staticmethod(handler), staticmethod(is_held_back)


def imitating(original: "Any", wrapper: "Any", module: str) -> "Any":
    wrapper.__name__ = wrapper.__qualname__ = original.__name__
    wrapper.__doc__, wrapper.__module__, wrapper.__wrapped__ = original.__doc__, module, original
    return _Builtin(wrapper) if type(original) is type(len) else wrapper


def _script_files() -> "Any":
    return thread.import_module("torchward.guard.saves.script_files")


def _guard_open(original: "Any") -> "Any":
    # Globals are gone when the interpreter shuts down, and finalizers still open files.
    truncating, state, is_finalizing, create, fspath = _TRUNCATING, thread, sys.is_finalizing, os.open, os.fspath

    def open(
        file: "Any",
        mode: str = "r",
        buffering: int = -1,
        encoding: "str | None" = None,
        errors: "str | None" = None,
        newline: "str | None" = None,
        closefd: bool = True,
        opener: "Any" = None,
    ) -> "Any":
        try:
            if state.intercept is not None and not is_finalizing():
                opened = state.intercept(file, mode, buffering, encoding, errors, newline, closefd, opener)
                if opened is not None:
                    return opened
            if mode not in truncating or opener is not None or not closefd or is_finalizing():
                return original(file, mode, buffering, encoding, errors, newline, closefd, opener)
            if (
                buffering == -1
                and not state.guard_new_files
                and ("b" not in mode or encoding is errors is newline is None)
            ):
                try:  # Creating the file shows that it is new, and costs no extra system call.
                    fd = create(name := fspath(file), truncating[mode], 0o666)
                except (OSError, TypeError, ValueError):
                    pass
                else:
                    new = original(fd, mode, -1, encoding, errors, newline)
                    (new if "b" in mode else new.buffer).raw.name = name
                    return new
            arguments = file, mode, buffering, encoding, errors, newline
            if state.open_stream is not None and (stream := state.open_stream(original, *arguments)) is not None:
                return stream
            try:
                wanted = not isinstance(file, int) and (state.guard_new_files or _is_worth_a_backup(file, mode))
                guard: Any = wanted and _script_files().open_guarded
            except (TypeError, ValueError, ImportError, SyntaxError, AttributeError):  # A bad path, or no import.
                guard = None
            guarded = guard(original, *arguments) if guard else None
            return original(*arguments) if guarded is None else guarded
        except BaseException as error:
            error.__traceback__ = error.__traceback__.tb_next  # type: ignore[union-attr]  # Hide this frame.
            raise

    return open


def open_old(file: "Any") -> io.FileIO:
    """Open a file of the script's for reading. Give it to `close_old` afterwards."""
    info = os.stat(file)
    old = thread.left_open.pop((info.st_dev, info.st_ino), None) or io.FileIO(file)
    old.seek(0)
    return old


def close_old(old: io.FileIO) -> None:
    """Closing any descriptor of a file ends the process's `lockf` locks on it, so a locked file is left open."""
    info, left_open = os.fstat(old.fileno()), thread.left_open
    left_open[info.st_dev, info.st_ino] = old
    for key, file in list(left_open.items()):
        if not is_locked(file):
            left_open.pop(key, None)
            file.close()


def is_locked(file: io.FileIO) -> bool:
    """Whether any process has a `lockf` lock on an open file. Only Linux shows a process its own."""
    if sys.platform != "linux":
        return False
    import fcntl

    try:  # A `struct flock` begins with the kind of lock. With zeros for the rest, it asks about the whole file.
        found = fcntl.fcntl(file, _F_OFD_GETLK, fcntl.F_WRLCK.to_bytes(2, sys.byteorder).ljust(32, b"\0"))
    except (OSError, ValueError):
        return False
    return int.from_bytes(found[:2], sys.byteorder) != fcntl.F_UNLCK


def _is_worth_a_backup(file: "Any", mode: str) -> bool:
    """A log, a table or a lock file is left alone. In text mode, only a single JSON document may be a checkpoint."""
    try:
        if not os.path.isfile(file) or not os.path.getsize(file):
            return False
        if "b" in mode or thread.files is not None:
            return True
        old = open_old(file)
        try:
            head = old.read(_SNIFF_BYTES).lstrip()
            old.seek(max(0, old.seek(0, 2) - 64))
            ends = head[:1] + old.read().rstrip()[-1:]
        finally:
            close_old(old)
    except OSError:
        return False
    return ends in (b"{}", b"[]") and b"}\n{" not in head and b"]\n[" not in head


def _guard_serializers(module: "Any") -> None:
    for name, (position, keyword) in SERIALIZERS.get(module.__name__, {}).items():
        if callable(original := vars(module).get(name)):
            setattr(module, name, imitating(original, _guard_serializer(original, position, keyword), module.__name__))


def _guard_serializer(original: "Any", position: int, keyword: str) -> "Any":
    is_finalizing, buffered, plain = sys.is_finalizing, io.BufferedWriter, io.FileIO

    def bound(args: "Any", options: "Any") -> "Callable[[Any], Any]":
        if position < len(args):
            return lambda file: original(*args[:position], file, *args[position + 1 :], **options)
        return lambda file: original(*args, **{**options, keyword: file})

    def serializer(*args: "Any", **options: "Any") -> "Any":
        file = args[position] if position < len(args) else options.get(keyword)
        if file is None or is_finalizing():
            return original(*args, **options)
        if type(file) is not buffered or type(file.raw) is not plain:
            return call_serializer(bound(args, options), file, rescue=keyword != "dst")
        try:  # A shortcut through `call_serializer` for the commonest case, a new file.
            repeatable = not file.tell()
        except (OSError, ValueError):
            repeatable = False
        try:
            return original(*args, **options)
        except OSError as error:
            if not repeatable or thread.files is not None or not _script_files().is_full_disk(error, file):
                raise
        return call_serializer(lambda file: _script_files().repeat(bound(args, options), file), file, repeated=True)

    return serializer


def call_serializer(
    write: "Callable[[Any], Any]", file: "Any", *, rescue: bool = True, repeated: bool = False
) -> "Any":
    """Return `write(file)`, which serializes to a path or a file object. With `rescue`, a failure leaves a copy."""
    raw, repeatable = file, type(file) is str or hasattr(file, "__fspath__")
    if not (repeatable or repeated):
        try:
            buffer = file.buffer if type(file) is io.TextIOWrapper else file
            raw = buffer.raw if type(buffer) in (io.BufferedWriter, io.BufferedRandom) else buffer
            repeatable = type(file) is io.BufferedWriter and not file.tell()
        except (OSError, ValueError):  # A pipe, or a closed file.
            pass
    outer = thread.files
    thread.files = files = _Files() if rescue else []
    try:
        if isinstance(raw, io.FileIO) and hasattr(raw, "join_serializer"):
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
    __slots__ = ()
    rescue = True
