"""Capture the output of a program that may hang or print without end."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

MAX_OUTPUT_BYTES = 1 << 20

# How long a program gets to clean up before it is killed.
_GRACE_SECONDS = 0.5


def output_of(command: Sequence[str], timeout: float) -> str:
    """Run `command` and return both of its output streams. Kill it and its children before returning.

    Raises `OSError` if it cannot start, and `TimeoutError` if it does not exit in time.
    """
    output, exit_code = run_program(command, timeout)
    if exit_code is None:
        raise TimeoutError(f"no answer in {timeout:g} seconds")
    return output


def run_program(
    command: Sequence[str], timeout: float, environ: Mapping[str, str] | None = None
) -> tuple[str, int | None]:
    """Like `output_of`, but also return the exit code, which is None if the program did not exit in time."""
    output, exit_code = bytearray(), None
    pipe, writer = os.pipe()
    reader = threading.Thread(target=_read, args=(pipe, output), daemon=True)
    try:
        reader.start()
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer, env=environ, start_new_session=True
        )
    except RuntimeError as error:  # No thread can be started.
        os.close(pipe)
        raise BlockingIOError(str(error)) from None
    finally:
        os.close(writer)
    try:
        with suppress(subprocess.TimeoutExpired):
            exit_code = process.wait(timeout)
    finally:
        _kill(process)
    reader.join(_GRACE_SECONDS)
    return os.fsdecode(bytes(output)), exit_code


def _read(pipe: int, output: bytearray) -> None:
    with open(pipe, "rb", buffering=0) as stream:
        while chunk := stream.read(MAX_OUTPUT_BYTES - len(output)):
            output += chunk


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_SECONDS)
    if sys.platform == "win32":
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # A process stuck on a dead mount survives SIGKILL.
        process.wait(_GRACE_SECONDS)
