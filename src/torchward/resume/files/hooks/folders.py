"""Changes to folders: creating, deleting, renaming and linking names, and setting their attributes."""

import errno
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torchward.resume.files import open_files, scope
from torchward.resume.files.hooks.state import (
    absolute_path,
    call_at,
    changing,
    is_scratch,
    job_path,
    kind_of,
    locate,
    readable,
    require,
    state,
    writing,
)
from torchward.resume.files.overlay import os_error
from torchward.resume.files.scope import unguarded


def _tree(path: str) -> list[str]:
    paths = [path]
    if state.journal is not None and kind_of(path) == stat.S_IFDIR:
        with suppress(OSError):
            for name in state.overlay.names_in(path) if state.overlay else os.listdir(path):
                paths += _tree(os.path.join(path, name))
    return paths


def mkdir(original: Any, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
    if (absolute := job_path(path, dir_fd)) is None or is_scratch(absolute):
        return original(path, mode, dir_fd=dir_fd)
    with writing() as overlay:
        if overlay:
            absolute = overlay.earlier_name(absolute)
            if absolute in overlay.creatable and os.path.isdir(overlay.locate(absolute)):
                return overlay.log("reveal", absolute)
        if kind_of(absolute) is not None:
            if not overlay and state.already_made(absolute):
                return None
            raise os_error(errno.EEXIST, os.fspath(path))
        with changing([absolute]):
            location = call_at(overlay.create, path, absolute, is_folder=True) if overlay else path
            return call_at(original, path, location, mode, dir_fd=dir_fd)


def remover(folder: bool, whole_tree: bool = False) -> Callable[..., Any]:
    def remove(original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
        if (absolute := job_path(path, options.get("dir_fd"))) is None:
            with unguarded:
                return original(path, *arguments, **options)
        with writing() as overlay:
            if absolute in state.already_gone and kind_of(absolute) is None:
                return state.already_gone.discard(absolute)
            if overlay and whole_tree and kind_of(absolute) != stat.S_IFDIR:
                if absolute in overlay.hidden:
                    overlay.remove(absolute)
                return original(os.path.join(overlay.new_copy(), os.path.basename(absolute)), *arguments, **options)
            if overlay:
                require(absolute, path, folder=folder)
                if folder and not whole_tree and overlay.names_in(absolute):
                    raise os_error(errno.ENOTEMPTY, os.fspath(path))
            paths = [] if kind_of(absolute) is None else _tree(absolute) if whole_tree else [absolute]
            with changing(paths):
                if overlay:
                    overlay.remove(absolute)
                else:
                    original(absolute if absolute in state.aliases.values() else path, *arguments, **options)
            _move_open_files(absolute, None)
            return None

    return remove


def rename(original: Any, src: Any, dst: Any, **options: Any) -> Any:
    path = job_path(dst, options.get("dst_dir_fd"))
    source = job_path(src, options.get("src_dir_fd"))
    if path is None and source is not None:  # To the job's files, that is a deletion.
        with writing() as overlay, changing(_tree(source)):
            if not overlay:
                return original(src, dst, **options)
            require(source, src)
            (shutil.copytree if kind_of(source) == stat.S_IFDIR else shutil.copy2)(overlay.locate(source), dst)
            return overlay.remove(source)
    source = source or absolute_path(src, options.get("src_dir_fd"))
    if path is None or source is None:
        return original(src, dst, **options)
    with writing() as overlay:
        if source in state.already_gone and kind_of(source) is None:
            return state.already_gone.discard(source)
        if overlay:
            require(source, src)
            if source == path:
                return None
            if path.startswith(f"{source}/"):
                raise os_error(errno.EINVAL, os.fspath(dst))
            if kind_of(path) is not None and path not in overlay.creatable:
                require(path, dst, folder=kind_of(source) == stat.S_IFDIR)
                if kind_of(path) == stat.S_IFDIR and overlay.names_in(path):
                    raise os_error(errno.ENOTEMPTY, os.fspath(dst))
            if not os.path.isdir(overlay.locate(os.path.dirname(path))):
                raise os_error(errno.ENOENT, os.fspath(dst))
        sources = _tree(source)
        with changing([path + inner[len(source) :] for inner in sources], () if scope.is_ignored(source) else sources):
            if overlay:
                overlay.rename(source, path)
            else:
                original(source if source in state.aliases.values() else src, dst, **options)
        if source != path:
            _move_open_files(path, None)
            _move_open_files(source, path)
        return None


def _move_open_files(source: str, path: str | None) -> None:
    for file in list(open_files.by_descriptor.values()):
        if f"{file.path}/".startswith(f"{source}/"):
            if path is None:
                open_files.by_descriptor.pop(file.fd, None)
            else:
                file.path = path + file.path[len(source) :]


def link(original: Any, src: Any, dst: Any, *arguments: Any, **options: Any) -> Any:
    if (path := job_path(dst, options.get("dir_fd", options.get("dst_dir_fd")))) is None:
        return original(src, dst, *arguments, **options)
    source = readable(src, follow=True, see_hidden=True) if original.__name__ == "link" else None
    with writing() as overlay:
        if kind_of(path) is not None and not (overlay and path in overlay.creatable):
            raise os_error(errno.EEXIST, os.fspath(dst))
        with changing([path]):
            if not overlay:
                return original(src, dst, *arguments, **options)
            location = call_at(overlay.create, dst, path)
            if source is None:
                return original(src, location)
            shutil.copy2(source, location)  # A write through a real link would change the original.
            return None


def set_attributes(original: Any, path: Any, *arguments: Any, **options: Any) -> Any:
    follow = options.get("follow_symlinks", True)
    if state.overlay is None or (absolute := job_path(path, options.get("dir_fd"), follow=follow)) is None:
        return original(path, *arguments, **options)
    with writing() as overlay:
        require(absolute, path)
        if overlay is None or overlay.is_disposable(overlay.locate(absolute)):
            original(locate(absolute), *arguments, **options)
        return None


def exchange(original: Any, one: str, other: str) -> Any:
    """A save falls back on two renames where it cannot swap two folders."""
    if job_path(one) is None and job_path(other) is None:
        return original(one, other)
    with writing() as overlay:
        if overlay:
            raise os_error(errno.ENOSYS, one)
        roots = [absolute_path(one) or one, absolute_path(other) or other]
        inner = {path[len(root) :] for root in roots for path in _tree(root)}
        with changing([root + name for root in roots for name in sorted(inner)]):
            return original(one, other)
