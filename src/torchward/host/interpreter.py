"""Query the job's Python interpreter, which may be as old as 3.6 and need not have torchward."""

import ast
import os
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec

from torchward.host.packages import Environment, installed
from torchward.host.programs import output_of

OLDEST_PYTHON = (3, 6)
TIMEOUT_SECONDS = 10
_QUOTED_CHARACTERS = 200

# DataLoader workers send their batches through a `Listener`. Whether TMPDIR can hold its socket depends on the
# file system, the length of the path and Python's patch release, so the interpreter itself has to try.
# The first line does nothing in Python, and stops a shell that was named by mistake before it runs the rest.
_QUERY_SCRIPT = """\
()
import sys
sys.path[:] = [entry for entry in sys.path if entry]
temp_dir = socket_error = None
try:
    import tempfile
    temp_dir = tempfile.gettempdir()
    from multiprocessing.connection import Listener
    Listener().close()
except OSError as error:
    socket_error = str(error)
answer = repr((tuple(sys.version_info[:3]), sys.path, temp_dir, socket_error))
print("\\ntorchward:" + str(answer.encode("ascii", "backslashreplace").decode()))
"""
_ANSWER = re.compile(r"^torchward:(\(\(\d+, \d+, \d+\), \[.*\))\r?$", re.MULTILINE)


class UnusablePython(Exception):
    """The program did not answer like a supported Python. The message is one line and names the program."""


@dataclass(frozen=True)
class Interpreter:
    """`temp_dir` is the folder that `tempfile` chose, if any. `socket_error` is why no socket can be made there."""

    environment: Environment
    temp_dir: str | None
    socket_error: str | None


def query_default_python() -> Interpreter:
    """Query this interpreter if it has torch. Otherwise, as under pipx, query the `python` on the PATH."""
    on_path = [] if find_spec("torch") else filter(None, map(shutil.which, ("python", "python3")))
    for python in (*on_path, sys.executable):
        with suppress(UnusablePython):
            return query_python(python)
    # No process can be started, which the `processes` check will report.
    own = Environment(sys.executable, sys.version_info[:3], installed(sys.path))
    return Interpreter(own, tempfile.gettempdir(), None)


def query_python(python: str, timeout: float = TIMEOUT_SECONDS) -> Interpreter:
    """Start `python` once, without importing its packages or writing bytecode."""
    if os.path.isdir(python) and not shutil.which(python):
        raise UnusablePython(f"{python} is a folder; name the Python program in it")
    try:
        output = output_of([python, "-B", "-c", _QUERY_SCRIPT], timeout)
    except OSError as error:
        raise UnusablePython(f"{python}: {error.strerror or error}") from None
    try:
        version, search_path, temp_dir, socket_error = ast.literal_eval(_ANSWER.findall(output)[0])
    except (IndexError, SyntaxError, ValueError):
        last_line = output.strip().rpartition("\n")[2][:_QUOTED_CHARACTERS]
        said = f"; it said: {last_line}" if last_line else ""
        raise UnusablePython(f"{python} is not a working Python{said}") from None
    if version < OLDEST_PYTHON:
        raise UnusablePython(
            "{} is Python {}.{}; doctor needs {}.{} or later".format(python, *version[:2], *OLDEST_PYTHON)
        )
    return Interpreter(Environment(python, version, installed(search_path)), temp_dir, socket_error)
