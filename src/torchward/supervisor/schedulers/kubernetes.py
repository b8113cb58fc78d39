"""Kubernetes: the termination log, which `kubectl describe pod` shows as the container's last message."""

import os
import re
from collections.abc import Sequence

from torchward.findings import Finding, as_text, printable, root_cause
from torchward.host.disks.mounts import read_mounts
from torchward.supervisor.process.launch import shell_that_keeps_signals
from torchward.supervisor.schedulers.scheduler import Scheduler

_USUAL_PATH = "/dev/termination-log"
_KUBELETS_FILE = re.compile(r"/pods/[^/]+/containers/[^/]+/\w+$")  # It is mounted at `terminationMessagePath`.
_LONGEST_MESSAGE = 4096  # Of a longer one, the kubelet keeps the end.
_PREFIX = b"torchward: "


class Kubernetes(Scheduler):
    kills_in_the_end = True

    def start(self) -> None:
        super().start()
        if shell := shell_that_keeps_signals("1"):
            self._console.say(
                f"warning: the pod's SIGTERM cannot reach this job, because {shell} does not pass it on. "
                "Start it with `exec torchward run`, or without a shell"
            )

    def report(self, findings: Sequence[Finding], error: str | None) -> None:
        path = next((mount.point for mount in read_mounts() if _KUBELETS_FILE.search(mount.root)), _USUAL_PATH)
        if not os.access(path, os.R_OK | os.W_OK):
            return
        finding = root_cause(findings) or (None if error else next(iter(findings), None))
        text = self._context.masker.mask(as_text(finding) if finding else printable(error or ""))
        with open(path, "r+b") as log:
            if log.read(len(_PREFIX)) in (b"", _PREFIX):  # Otherwise it is the job's own, which a controller may parse.
                message = _PREFIX + text.encode(errors="replace") if text else b""
                log.seek(0)
                log.truncate()
                log.write(message[:_LONGEST_MESSAGE].decode(errors="ignore").encode())
