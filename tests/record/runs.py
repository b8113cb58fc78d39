"""Records for tests to read."""

import json
import os

from torchward.findings import Evidence, Finding, Fix
from torchward.record.reading.lookup import find_job
from torchward.render.report.job import join

START = 1_700_000_000.0
DISK_FULL = Finding(
    "disk-full",
    "certain",
    "error",
    "/data ran out of space while saving ckpt/model_3.pt.",
    (Evidence("stderr", "OSError: [Errno 28] No space left on device", 7, 0),),
    (Fix("See what is using the space.", "df -h /data"),),
    ("needs 300 MB, 100 MB free",),
)


def report_of(exit_code=0, findings=(), exception=None):
    found = [finding.to_dict() for finding in findings]
    attempt = {"attempt": 2, "started": START, "seconds": 1.0, "exit_code": exit_code, "findings": found}
    return {"schema": 1, "findings": found, "exit_code": exit_code, "attempts": [attempt], "exception": exception}


def failed_run(text="train.py", finding=DISK_FULL):
    """The entries of a run that was restarted and then filled /data. `text` stands wherever a job chooses the words."""

    def entry(at, kind, **keys):
        return {"kind": kind, "time": START + at, **keys}

    def sample(seconds):
        disk = [min(seconds // 30 * 300, 900) * 10**6, 10**9]
        gauges = {"job-memory": [seconds * 10**7, 8 * 10**9], "disk:/data": disk, f"disk:/{text}": [1, 100]}
        return entry(seconds, "sample", gauges=gauges)

    return [
        entry(0, "run", schema=1, command=["python", text], directory="/app", host=text, platform="linux"),
        entry(0, "attempt-started", attempt=1, pid=10),
        *map(sample, range(1, 120)),
        *(entry(30 * n, "checkpoint", path=f"/app/{text}", bytes=3e8, seconds=2, rank=0, count=1) for n in (1, 2, 3)),
        entry(40, "stacks", text=f"Thread 1\n  {text}"),
        entry(41, "attempt-ended", attempt=1, exit_code=137),
        entry(42, "set-aside", path=text, to=text),
        entry(43, "attempt-started", attempt=2, pid=11),
        entry(119, "save-failed", path=text, rank=0),
        entry(119, "log", text=f"{text}\nOSError: [Errno 28] No space left on device"),
        entry(120, "attempt-ended", attempt=2, exit_code=1),
        entry(120, "finished", report=report_of(1, [finding])),
    ]


def write_journal(folder, entries, number=0):
    path = folder / f"run-20231114-221320-{number:06d}abcd.jsonl"
    path.write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return path


def read_job(path):
    """The job that `report PATH` shows."""
    return join(find_job(str(path)))


class Night:
    """Writes made-up runs of `python train.py` to one folder. Each entry is `(second, kind, keys)`."""

    def __init__(self, folder):
        self.folder, self._count = folder, 0

    def run(self, start, *entries, exit_code=None, findings=(), report=(), command=None, host="node1", **invocation):
        """Without `exit_code`, the run is cut off after its last entry."""
        keys = dict.fromkeys(["executable", "resume", "checkpoint_dir", "scheduled"]) | invocation
        options = ["--resume", keys["resume"], "--"] if keys["resume"] else ["--"]
        keys = {"program": ["torchward"], "options": options, "outputs": [], "variables": {}} | keys
        header = {"schema": 1, "command": command or ["python", "train.py"], "directory": "/app", "host": host}
        entries = [(0, "run", header | {"invocation": keys}), (0, "attempt-started", {"attempt": 1}), *entries]
        if exit_code is not None:
            end, number = entries[-1][0] + 1, max(keys.get("attempt", 1) for _, _, keys in entries)
            ended = report_of(exit_code, findings) | dict(report)
            ended["attempts"][0]["attempt"] = number
            entries += [(end, "attempt-ended", {"attempt": number, "exit_code": exit_code})]
            entries += [(end, "finished", {"report": ended})]
        self._count += 1
        lines = [{"kind": kind, "time": START + start + at, **keys} for at, kind, keys in entries]
        os.utime(path := write_journal(self.folder, lines, self._count), (START, START))
        return path


def trained(at, first, last, attempt=1, rank=0):
    """Steps `first` to `last`, of one second each."""
    steps = {"first_step": first, "step": last, "seconds": last - first + 1, "earlier_seconds": 0}
    return at, "progress", {"attempt": attempt, "rank": rank, "loss": 1 / last, "non_finite_since": None, **steps}


def saved(at, step, path="/app/ckpt/last.pt"):
    return at, "checkpoint", {"path": path, "bytes": 10, "seconds": 0, "count": 1, "step": step}


def snapshot(at, step):
    return at, "snapshot", {"path": f"/app/state/step-{step}.pt", "step": step}


def resumed(at, step, verdict="exact"):
    return at, "resume", {"step": step, "verdict": verdict, "text": "it matches"}


def under_slurm(restarts=0, task=0, tasks=1, id="4711"):
    step = 0 if tasks > 1 else None
    return {
        "id": id,
        "cluster": "",
        "node": f"n{task}",
        "restarts": restarts,
        "task": task,
        "tasks": tasks,
        "step": step,
    }
