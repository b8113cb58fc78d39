"""Compiling the user's own source files with their loops rewritten. Installed packages are left alone,
apart from the training loops of the frameworks.
"""

import ast
import builtins
import functools
import hashlib
import os
import runpy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType
from typing import Any

from torchward.findings.debug import debug
from torchward.resume import frameworks
from torchward.resume.loops import rewrite

_INSTALLED = tuple(os.path.dirname(path) + os.sep for path in (os.__file__, os.path.dirname(os.path.dirname(__file__))))
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_GENERATED = ("torchinductor", "_remote_module_", f"{os.sep}.cache{os.sep}", ".triton")
_START_FOLDER = os.getcwd()


@dataclass(frozen=True)
class SourceFile:
    """One of the user's files. `name` is its path from the folder in which the job started."""

    name: str
    digest: str
    code: CodeType
    rewritten: rewrite.RewrittenModule

    @functools.cached_property
    def strings(self) -> set[str]:
        return {each for code in code_objects(self.code) for each in code.co_consts if isinstance(each, str)}

    @functools.cached_property
    def names(self) -> set[str]:
        return {each for code in code_objects(self.code) for each in code.co_names}


files: dict[str, SourceFile] = {}
"""The files that have been compiled, by `co_filename`."""

namespaces: dict[tuple[str, str], dict[str, Any]] = {}
"""The globals of the user's modules, by the names of the file and of the module."""


def install(on_start: Callable[[SourceFile, dict[str, Any]], None], on_end: Callable[[dict[str, Any]], None]) -> None:
    """Rewrite the main script and what it imports. The callbacks run before and after the code of each module."""

    def start() -> None:
        frame = sys._getframe(1)
        source = files[frame.f_code.co_filename]
        if not frameworks.training_loops(frame.f_code.co_filename):
            namespaces[source.name, module_name(frame.f_globals.get("__name__"))] = frame.f_globals
        on_start(source, frame.f_globals)

    vars(builtins).update({rewrite.START_HOOK: start, rewrite.END_HOOK: lambda: on_end(sys._getframe(1).f_globals)})
    loader: Any = SourceFileLoader
    get_code = loader.get_code
    loader.get_code = lambda self, name: _compile(self.path) or get_code(self, name)
    _rewrite_run_path()
    _rewrite_main_script()


def module_name(name: object) -> str:
    """Return a module's name, with one name for the main script whether or not `multiprocessing` runs it."""
    return "__main__" if name == "__mp_main__" else str(name)


def names() -> set[str]:
    """Return the globals, attributes and imported modules that the user's source names."""
    return {name for path, file in files.items() if not frameworks.training_loops(path) for name in file.names}


def is_users_module(name: str) -> bool:
    return any(name == each for _, each in namespaces)


def is_users_file(path: str) -> bool:
    is_installed = path.startswith(_INSTALLED) or _PACKAGE_FOLDERS.intersection(path.split(os.sep))
    return not is_installed and not any(part in path for part in _GENERATED) and os.path.isfile(path)


def is_lasting(file: SourceFile) -> bool:
    """Whether a file will be there at the next start. A library may run a copy of a configuration file instead."""
    return os.path.exists(os.path.join(_START_FOLDER, file.name))


def digest_on_disk(name: str) -> str | None:
    try:
        with open(os.path.join(_START_FOLDER, name), "rb") as file:
            return _digest(file.read())
    except OSError:
        return None


def users_frames(frame: FrameType | None) -> list[FrameType]:
    """Return the frames of the user's code, from the outermost to `frame`."""
    frames = []
    while frame is not None:
        if frame.f_code.co_filename in files:
            frames.append(frame)
        frame = frame.f_back
    return frames[::-1]


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def _digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:32]


def _compile(path: str) -> CodeType | None:
    """Return None for a file that is not the user's or does not compile. Python then treats it as usual."""
    absolute = os.path.abspath(path)
    name, only = frameworks.training_loops(absolute) or (None, None)
    if not (name or is_users_file(absolute)):
        return None
    try:
        with open(path, "rb") as file:
            text = file.read()
        rewritten = rewrite.rewrite(tree := ast.parse(text, path), only)
        code = compile(tree, path, "exec", dont_inherit=True)
        files[path] = SourceFile(name or os.path.relpath(absolute, _START_FOLDER), _digest(text), code, rewritten)
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        debug("the loops of %s are not followed: %r", path, error)
        return None
    return code


def _rewrite_run_path() -> None:
    """`multiprocessing` runs the main script of a spawned process with `runpy.run_path`."""
    internals: Any = runpy
    original = internals._get_code_from_file

    def get_code(*arguments: str) -> Any:
        found = original(*arguments)  # Before Python 3.12.4, this is the code and the path.
        code = _compile(arguments[-1])
        return found if code is None else (code, found[1]) if isinstance(found, tuple) else code

    internals._get_code_from_file = get_code


def _rewrite_main_script() -> None:
    """Python runs `python train.py` from C, past every import hook, unless a path hook claims the file.

    It then puts the file on `sys.path` and calls `runpy._run_module_as_main`, as it does for a zip application.
    """
    script = sys.argv[0]
    is_installed_program = os.path.dirname(os.path.abspath(script)) == os.path.dirname(sys.executable)
    if script in ("", "-", "-c", "-m") or is_installed_program:
        return
    internals: Any = runpy
    run_module = internals._run_module_as_main

    def claim(path: str) -> object:
        if sys._getframe().f_back is not None or os.path.abspath(path) != os.path.abspath(script):
            raise ImportError
        sys.path_hooks = [hook for hook in sys.path_hooks if hook is not claim]
        if (code := _compile(path)) is None:
            raise ImportError
        internals._run_module_as_main = functools.partial(run, path, code)
        return code

    def run(path: str, code: CodeType, *_: object) -> None:
        internals._run_module_as_main = run_module
        del sys.path_importer_cache[path]
        sys.path[:1] = [] if getattr(sys.flags, "safe_path", False) else [os.path.dirname(os.path.realpath(path))]
        namespace = vars(sys.modules["__main__"])
        namespace.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        try:
            exec(code, namespace)
        except BaseException as error:
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # Leave this frame out.
            raise

    sys.path_hooks.insert(0, claim)  # type: ignore[arg-type]
