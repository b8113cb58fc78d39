# ruff: noqa: UP004, UP031, UP036
# mypy: ignore-errors
"""The way into an unmodified job: `run` puts this folder, which holds nothing else, first on PYTHONPATH.

Every Python that the job starts runs this file, so it has to parse on 2.7, and does little until torch is imported.
"""

import os
import sys

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_GUARD = os.path.dirname(_FOLDER)


def _say_off(reason):
    if sys.stderr is not None:
        sys.stderr.write("torchward: this process is not protected: %s\n" % reason)


class _OldPython(object):
    """An import hook, for both protocols, that finds nothing."""

    def find_spec(self, name, path=None, target=None):
        if name == "torch" and self in sys.meta_path:
            import pkgutil

            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            if pkgutil.find_loader(name):
                _say_off("the guard needs Python 3.10 or later, and this is %d.%d." % sys.version_info[:2])

    find_module = find_spec


class _Package(object):
    """Finds `torchward` alone, and none of the packages beside it. A job that has its own copy uses only that one."""

    def __init__(self, imports):
        self._imports = imports

    def find_spec(self, name, path=None, target=None):
        if name != "torchward" or self._imports.is_searching(name):
            return None
        spec = self._imports.find_elsewhere(name, path)
        if spec is not None and spec.origin is not None:  # Without an origin, it is just a folder of that name.
            return spec
        from importlib.util import spec_from_file_location

        return spec_from_file_location(name, os.path.join(os.path.dirname(_GUARD), "__init__.py"))


def _start_guard(torch):
    try:
        from torchward.guard import protect

        protect()
    except Exception as error:
        _say_off("the guard did not start (%s: %s)." % (type(error).__name__, error))


def _load(name):
    """Load a module of the guard by its path, without importing torchward."""
    module = type(sys)("_torchward_" + name)
    type(__loader__)(module.__name__, os.path.join(_GUARD, name + ".py")).exec_module(module)
    return module


def _install_hooks():
    if sys.version_info < (3, 10):
        sys.meta_path.insert(0, _OldPython())
        return
    imports = _load("imports")
    sys.meta_path.insert(0, _Package(imports))
    imports.when_imported("torch", _start_guard)
    open_hook = _load("open_hook")
    if "saves" not in os.environ.get("TORCHWARD_WITHOUT", ""):
        open_hook.install(imports)
        if os.environ.get("_TORCHWARD_EARLIER"):
            __import__("torchward.guard.keep", fromlist=["keep"]).watch_earlier_attempt()
    if "_TORCHWARD_RELAYS" in os.environ:
        _load("stdio").install(open_hook.thread)
    if "_TORCHWARD_RESUME" in os.environ:
        __import__("torchward.resume.startup", fromlist=["start"]).start(imports, open_hook)


def _run_the_next_sitecustomize():
    this = sys.modules.pop(__name__)
    _OldPython.module = this  # Python 2 empties a module that nothing refers to.
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", str(error).split()[-1]) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
try:
    _install_hooks()
finally:
    _run_the_next_sitecustomize()
