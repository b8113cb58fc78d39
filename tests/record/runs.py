"""Records for tests to read."""

import json

from torchward.findings import Evidence, Finding, Fix
from torchward.record.lookup import find_job
from torchward.render.job import join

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
