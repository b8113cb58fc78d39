"""Parse the frames of a traceback, in the styles of Python, IPython, rich and pytest."""

from collections.abc import Sequence

from torchward.diagnosis.events import Frame
from torchward.findings.patterns import lazy_compile

_FILE = r"(?P<path>(?:[A-Za-z]:)?[^\s:\"']{0,400}\.pyx?|<ipython-input-[\w-]+>)"
_NAME = r"(?P<function>[\w.<>]+)"
_STYLES = (
    lazy_compile(rf" *File +\"?(?P<path>[^\"]{{1,400}}?)\"?, +line +(?P<line>\d{{1,9}})(?:,? +in +{_NAME})?"),
    lazy_compile(rf" *(?:Cell|Input) (?P<path>In ?\[\d*\]),(?: line (?P<line>\d{{1,9}})| in {_NAME})"),
    lazy_compile(rf" *(?:File )?{_FILE}(?::(?P<line>\d{{1,9}}))?[,:]? in {_NAME}"),
    lazy_compile(rf" *(?:File )?{_FILE}:(?P<line>\d{{1,9}})(?P<function>):?$"),
    lazy_compile(rf" *{_FILE}\", line (?P<line>\d{{1,9}}), in {_NAME}"),  # The start of the line was cut off.
)
_SIGNATURE = lazy_compile(r"^\((?:[^()]|\([^()]*\))*\)?")
_LIBRARY = lazy_compile(
    r"-packages/|/lib/python|/Lib/|^<(?!ipython|stdin)|/bin/|\.pyx$|/torch/|/torchward/"
    r"|(?:conda\d?|[Pp]ython\d*|/envs/[^/]+)/lib/"
)
_ENTRY_POINT = lazy_compile(
    r"<module>|<cell|_run_module_as_main|_run_code|_bootstrap$|_wrap$|spawn_main|decorated_main|^test_|^$"
)
_SCRIPT = lazy_compile(r"\w*(?:main|launch|train|run|cli|Fire)\(.*")
"""The call that starts an installed script, such as a launcher."""
_CLEANUP_FUNCTIONS = frozenset({"__del__", "_run_finalizers", "_remove_temp_dir", "_exitfunc", "_exit_function"})
_PIPES = lazy_compile(r"multiprocessing/(connection|resource_sharer|spawn)\.py")


def parse_frame(text: str) -> tuple[Frame, str] | None:
    """Return the frame that `text` starts with and the rest of the line, or None."""
    if ".py" in text or "File" in text or "In" in text or "<ipython" in text:
        for style in _STYLES:
            if found := style.match(text):
                line = int(found["line"]) if found["line"] else None
                rest = _SIGNATURE.sub("", text[found.end() :])
                return Frame(found["path"], line, found["function"] or ""), rest
    return None


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame that is not in a library."""
    return next((frame for frame in reversed(frames) if not _LIBRARY.search(frame.path.replace("\\", "/"))), None)


def starts_at_entry_point(frames: Sequence[Frame]) -> bool:
    """Return whether the traceback starts where the process did. A caught exception's starts at its handler."""
    return bool(frames and _ENTRY_POINT.search(frames[0].function))


def starts_in_an_import(frames: Sequence[Frame]) -> bool:
    """Return whether a library printed this while being imported, as it may when an optional part is missing."""
    first = frames[0]
    is_script = _SCRIPT.search(first.source) or any(_SCRIPT.fullmatch(f"{frame.function}()") for frame in frames[1:2])
    return first.function == "<module>" and "-packages/" in first.location and not is_script


def is_in_cleanup(frames: Sequence[Frame]) -> bool:
    return any(frame.function in _CLEANUP_FUNCTIONS for frame in frames)


def is_waiting_on_pipe(frames: Sequence[Frame]) -> bool:
    """Return whether this was raised on a pipe between processes, which happens when the other one has failed."""
    return bool(frames and _PIPES.search(frames[-1].location))
