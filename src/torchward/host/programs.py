"""Asking another program a question, when it may hang, flood us, or be something else than its name says."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress

MAX_OUTPUT_BYTES = 1 << 20

# How long a program has to clear up after itself, once we no longer wait for its answer.
_PARTING_SECONDS = 0.5


def output_of(command: Sequence[str], timeout: float) -> str:
    """What `command` prints on both streams. Raises `OSError`, and `TimeoutError` if it does not end in time.

    Neither it nor a process that it started outlives the call.
    """
    output = bytearray()
    pipe, writer = os.pipe()
    reader = threading.Thread(target=_read, args=(pipe, output), daemon=True)
    try:
        reader.start()
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=writer, stderr=writer, start_new_session=True
        )
    except RuntimeError as error:  # How Python says that it can have no more threads.
        os.close(pipe)
        raise BlockingIOError(str(error)) from None
    finally:
        os.close(writer)
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"no answer in {timeout:g} seconds") from None
    finally:
        _end(process)
    reader.join(_PARTING_SECONDS)
    return os.fsdecode(bytes(output))


def _read(pipe: int, output: bytearray) -> None:
    with open(pipe, "rb", buffering=0) as stream:
        while chunk := stream.read(MAX_OUTPUT_BYTES - len(output)):
            output += chunk


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_PARTING_SECONDS)
    if sys.platform == "win32":
        process.kill()
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # One that is stuck on a dead mount may outlast even that.
        process.wait(_PARTING_SECONDS)
