"""Putting the hooks in place of the functions of `os` and `shutil`."""

import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchward.resume.files.hooks import folders, reads, writes
from torchward.resume.files.hooks.state import state
from torchward.resume.files.scope import unguarded
from torchward.storage import syscalls

_WRITERS: dict[str, Callable[..., Any]] = {
    "open": writes.os_open,
    "write": writes.on_descriptor(writes.write_to),
    "close": writes.on_descriptor(writes.close_file),
    "ftruncate": writes.on_descriptor(lambda file, call, length: writes.change_in_place(file, lambda: call(length))),
    "truncate": writes.truncate_path,
    "mkdir": folders.mkdir,
    **dict.fromkeys(("remove", "unlink"), folders.remover(folder=False)),
    "rmdir": folders.remover(folder=True),
    **dict.fromkeys(("rename", "replace"), folders.rename),
    **dict.fromkeys(("link", "symlink"), folders.link),
}
_WHILE_CATCHING_UP: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("stat", "access", "listxattr", "getxattr"), reads.reader(follow=True)),
    **dict.fromkeys(("lstat", "readlink"), reads.reader(follow=False)),
    "listdir": reads.listdir,
    "scandir": reads.scandir,
}
_WHILE_CATCHING_UP.update(dict.fromkeys(("chmod", "chown", "utime", "setxattr"), folders.set_attributes))


def install_hooks(imitating: Callable[[Any, Any, str], Any], when_imported: Callable[..., None]) -> None:
    """Wrap the functions. `imitating(original, wrapper, module)` makes a wrapper pass for a built-in function."""
    if state.overlay:
        when_imported("safetensors", reads.hook_safetensors)
        when_imported("torch", reads.hook_torch)
    hooks = _WRITERS | (_WHILE_CATCHING_UP if state.overlay else {})
    hooked = [(os, name, hook) for name, hook in hooks.items() if hasattr(os, name)]
    hooked += [
        (shutil, "rmtree", folders.remover(folder=True, whole_tree=True)),
        (syscalls, "exchange", folders.exchange),
    ]
    wrappers = {}
    for module, name, hook in hooked:
        original = getattr(module, name)
        wrapper = _wrapper(original, hook, name in _WHILE_CATCHING_UP)
        vars(wrapper).update(getattr(original, "__dict__", {}))
        wrappers[id(original)] = wrapper = imitating(original, wrapper, module.__name__)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in supported:
                supported.add(wrapper)
    # These hold on to the functions: pathlib's accessor in Python 3.10, and its globber since 3.13.
    holders = getattr(sys.modules[Path.__module__], "_NormalAccessor", None)
    globber = getattr(sys.modules.get("glob"), "_StringGlobber", None)
    for holder in filter(None, (os, shutil, syscalls, holders, globber)):
        for name, value in list(vars(holder).items()):
            if (wrapper := wrappers.get(id(value.__func__ if type(value) is staticmethod else value))) is not None:
                setattr(holder, name, wrapper)


def _wrapper(original: Any, hook: Callable[..., Any], only_while_catching_up: bool) -> Any:
    # Globals are gone when the interpreter shuts down, and finalizers still use files.
    is_finalizing, thread, shared = sys.is_finalizing, unguarded, state

    def wrapper(*arguments: Any, **options: Any) -> Any:
        if (only_while_catching_up and shared.overlay is None) or thread.depth or is_finalizing():
            return original(*arguments, **options)
        return hook(original, *arguments, **options)

    return wrapper
