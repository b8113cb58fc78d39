"""`--notify`: runs the user's command, or sends to an Apprise URL, in the background so that the job is not delayed."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torchward.findings import Finding, as_text, printable
from torchward.findings.units import format_time
from torchward.storage.locations import is_url
from torchward.supervisor import apprise_sender
from torchward.supervisor.process import signals
from torchward.supervisor.process.console import Console
from torchward.supervisor.process.process_tree import ProcessTree
from torchward.supervisor.process.relay import STDERR

TIMEOUT_SECONDS = 60

_SENDER = (sys.executable, apprise_sender.__file__)
_URL_PROBLEMS = {
    apprise_sender.NOT_INSTALLED: "a URL needs Apprise: pip install apprise",
    apprise_sender.BAD_URL: "Apprise does not accept this URL. A plain webhook is written json://HOST/PATH or jsons://",
}


def problem_with(target: str) -> str | None:
    """Say why nothing could ever be sent to `target`, so that the user hears of it now. Nothing is sent."""
    if is_url(target):
        with suppress(OSError, subprocess.TimeoutExpired):
            request = json.dumps({"url": target}).encode()
            done = subprocess.run(_SENDER, input=request, capture_output=True, timeout=TIMEOUT_SECONDS)
            return _URL_PROBLEMS.get(done.returncode)
    return None


class Notifier:
    def __init__(self, console: Console, processes: ProcessTree) -> None:
        self._console, self._processes = console, processes
        self._threads: list[threading.Thread] = []

    def notify(self, target: str, document: Mapping[str, Any]) -> None:
        """Give `document` to a command as JSON on its standard input, or to a URL as text. No shell sees its words."""
        to_url = is_url(target)
        data = json.dumps({"url": target, "message": as_message(document)} if to_url else document) + "\n"
        process = subprocess.Popen(
            _SENDER if to_url else target,
            shell=not to_url,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL if to_url else STDERR,
            stderr=subprocess.DEVNULL if to_url else None,
            start_new_session=True,
            preexec_fn=signals.child_setup(),
        )
        self._processes.exclude(process.pid)
        thread = threading.Thread(target=self._feed_and_wait, args=(process, data, to_url), daemon=True)
        thread.start()
        self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]

    def busy(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    def _feed_and_wait(self, process: subprocess.Popen[bytes], data: str, to_url: bool) -> None:
        try:
            process.communicate(data.encode(), TIMEOUT_SECONDS)
            problem = f"failed with exit code {process.returncode}"
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            problem = f"was stopped after {format_time(TIMEOUT_SECONDS)}"
        if process.returncode and to_url:
            self._console.say_once("a message could not be delivered to the --notify URL")
        elif process.returncode:
            self._console.say_once(f"the --notify command {problem}")
        self._processes.forget(process.pid)


def as_message(document: Mapping[str, Any]) -> dict[str, str]:
    """Word a notification for a person. Returns the arguments of `Apprise.notify`."""
    from torchward.causes import Trait
    from torchward.record.reading.reader import has_trait

    findings = [Finding.from_dict(finding) for finding in document["findings"]]
    exit_code, stopped = document.get("exit_code"), document.get("stopped") or {}
    if exit_code is None:
        kind, state = "warning", "is in trouble"
    elif document.get("restarting") or stopped.get("requeued"):
        kind, state = "warning", "was requeued" if stopped.get("requeued") else "failed, and is being restarted"
    elif stopped.get("reason") or any(has_trait(finding, Trait.STOP_REQUEST) for finding in findings[:1]):
        kind, state = "warning", "was stopped"
    elif exit_code:
        kind, state = "failure", f"failed with exit code {exit_code}"
    else:
        kind, state = ("warning", "exited 0, with a problem") if findings else ("success", "finished")
    lines = [f"The job {state} on {socket.gethostname()}: {document['command']}"]
    if (step := document.get("step")) is not None:
        lines.append(f"Last step {step:,}" + ("" if document["loss"] is None else f", loss {document['loss']:.5g}"))
    if document.get("exception"):
        lines.append(document["exception"]["text"])
    paragraphs = ["\n".join(map(printable, lines)), *map(as_text, findings)]
    if document.get("report"):
        paragraphs.append(printable(f"For the whole run: {document['report']}"))
    title = f"torchward: the job {state}" + (f" ({findings[0].cause})" if findings else "")
    return {"title": title, "body": "\n\n".join(paragraphs), "notify_type": kind}
