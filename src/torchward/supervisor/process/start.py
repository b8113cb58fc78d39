"""Starting the job as a shell would."""

import errno
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from torchward.supervisor.options import CannotStart
from torchward.supervisor.process import signals
from torchward.supervisor.process.relay import STDERR, STDOUT

NOT_EXECUTABLE, NOT_FOUND = 126, 127


def start_job(
    command: Sequence[str], environment: Mapping[str, str], outputs: Mapping[int, int]
) -> subprocess.Popen[bytes]:
    """Start `command` in `run`'s process group. It inherits every descriptor but those that `outputs` replaces."""
    try:
        return subprocess.Popen(
            command,
            executable=_on_windows_path(command[0], environment),
            env=environment,
            stdout=outputs.get(STDOUT),
            stderr=outputs.get(STDERR),
            close_fds=sys.platform == "win32",
            preexec_fn=signals.child_setup(),
        )
    except OSError as error:
        name = command[0]
        found = shutil.which(name) if name else None
        if error.errno == errno.ENOEXEC and found and _is_text(found):
            return start_job(["/bin/sh", found, *command[1:]], environment, outputs)
        if error.errno == errno.ENOENT and found:
            raise CannotStart(f"{name}: the interpreter on its first line was not found", NOT_EXECUTABLE) from None
        hint = f" (to run a script: torchward run -- python {name})" if name.endswith(".py") else ""
        if error.errno == errno.ENOENT or not name:
            raise CannotStart(f"{name}: command not found{hint}", NOT_FOUND) from None
        reason = os.strerror(errno.EISDIR) if os.path.isdir(name) else error.strerror
        raise CannotStart(f"{name}: {reason}{hint}", NOT_EXECUTABLE) from None


def _on_windows_path(name: str, environment: Mapping[str, str]) -> str | None:
    """Search as a shell does. Windows would look beside the base interpreter first (python/cpython#86207)."""
    return shutil.which(name, path=environment.get("PATH")) if sys.platform == "win32" else None


def _is_text(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.readline(80)
