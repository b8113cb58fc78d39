"""Running code just after a module is imported.

`boot/sitecustomize.py` loads this file by its path into every Python process of a job, so it imports next to nothing.
"""

import sys
from _thread import allocate_lock, get_ident, start_new_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_IMPORT_SECONDS = 10

_waiting: "dict[str, list[Callable[[ModuleType], None]]]" = {}
_searching: "set[tuple[str, int]]" = set()


def when_imported(name: str, action: "Callable[[ModuleType], None]") -> None:
    """Call `action` once with the module: now if it is loaded, else before whoever imports it can see it."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if module is not None and not getattr(spec, "_initializing", False):
        action(module)
        return
    _waiting.setdefault(name, []).append(action)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if spec is not None and len(_waiting[name]) == 1:
        _watch_unfinished_import(name, spec)


def _watch_unfinished_import(name: str, spec: "Any") -> None:
    """Handle a module that is half way through its import, as `safetensors.torch` is when it first imports torch.

    It is too late to wrap its loader, but the import system ends by clearing `_initializing`.
    """
    plain: Any = type(spec)

    def set_attribute(self: "Any", attribute: str, value: object) -> None:
        plain.__setattr__(self, attribute, value)
        if attribute == "_initializing" and not value:
            plain.__setattr__(self, "__class__", plain)
            if name in sys.modules:  # Else its import failed.
                _run_actions(name, sys.modules[name])

    spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": set_attribute})


def _run_actions(name: str, module: "ModuleType") -> None:
    """Just after torch's import, the guard's own would set off a full collection that takes longer than they do."""
    import gc

    was_enabled = gc.isenabled()
    gc.disable()
    try:
        for action in _waiting.pop(name, ()):
            action(module)
    finally:
        if was_enabled:
            gc.enable()


def import_uninterrupted(name: str) -> "ModuleType":
    """Import a module so that a signal handler which needs it too never sees it half initialised.

    Handlers run in the main thread, so the import runs in another, and the handler waits for it.
    """
    module = sys.modules.get(name)
    if module is not None and not getattr(module.__spec__, "_initializing", False):
        return module
    done = allocate_lock()

    def load() -> None:
        try:  # noqa: SIM105
            __import__(name)
        except BaseException:  # The import below raises it again.
            pass
        done.release()

    done.acquire()
    try:
        start_new_thread(load, ())
    except RuntimeError:  # At exit, or at the limit on threads.
        done.release()
    done.acquire(timeout=_IMPORT_SECONDS)  # The caller may hold an import lock that the thread needs.
    __import__(name)
    return sys.modules[name]


def is_searching(name: str) -> bool:
    """Whether a finder is being asked for `name` by `find_elsewhere`, and so should leave it to the others."""
    return (name, get_ident()) in _searching


def find_elsewhere(name: str, path: "Sequence[str] | None") -> "ModuleSpec | None":
    """Return what the import system would find without the guard's finders."""
    _searching.add(search := (name, get_ident()))
    try:
        finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
        return next((spec for finder in finders if (spec := finder.find_spec(name, path)) is not None), None)
    finally:
        _searching.discard(search)


class _Finder:
    """This finder stays installed, because libraries look a module up long before they import it."""

    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: object = None) -> "ModuleSpec | None":
        if name not in _waiting or is_searching(name):
            return None
        spec: Any = find_elsewhere(name, path)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(name, spec.loader)
        return spec  # type: ignore[no-any-return]


class _Loader:
    """Wraps a module's loader until the module runs, and then puts the real loader back."""

    def __init__(self, name: str, loader: "Any") -> None:
        self._name = name
        self._loader = loader

    def __getattr__(self, attribute: str) -> object:
        return getattr(object.__getattribute__(self, "_loader"), attribute)

    def exec_module(self, module: "Any") -> None:
        if module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _run_actions(self._name, sys.modules.get(self._name, module))


_finder = _Finder()
