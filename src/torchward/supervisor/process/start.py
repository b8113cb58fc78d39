"""Starting the job as a shell would."""

import errno
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence

from torchward.supervisor.options import CannotStart

NOT_EXECUTABLE, NOT_FOUND = 126, 127


def start(command: Sequence[str], environment: Mapping[str, str], stderr: int) -> subprocess.Popen[bytes]:
    """Start `command` in our own process group, with our standard input and output and any inherited descriptor."""
    try:
        return subprocess.Popen(command, env=environment, stderr=stderr, close_fds=sys.platform == "win32")
    except OSError as error:
        name = command[0]
        found = shutil.which(name) if name else None
        if error.errno == errno.ENOEXEC and found and _is_text(found):
            return start(["/bin/sh", found, *command[1:]], environment, stderr)
        if error.errno == errno.ENOENT and found:
            raise CannotStart(f"{name}: the interpreter on its first line was not found", NOT_EXECUTABLE) from None
        hint = f" (to run a script: torchward run -- python {name})" if name.endswith(".py") else ""
        if error.errno == errno.ENOENT or not name:
            raise CannotStart(f"{name}: command not found{hint}", NOT_FOUND) from None
        reason = os.strerror(errno.EISDIR) if os.path.isdir(name) else error.strerror
        raise CannotStart(f"{name}: {reason}{hint}", NOT_EXECUTABLE) from None


def exit_code(status: int) -> int:
    """A `returncode` as a shell gives it."""
    return 128 - status if status < 0 else status


def _is_text(path: str) -> bool:
    with open(path, "rb") as file:
        return b"\0" not in file.readline(80)
