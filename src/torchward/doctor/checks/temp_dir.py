"""Is the temporary folder usable? DataLoader workers keep a socket there, and Lightning whole checkpoints."""

import errno
import os

from torchward.doctor.check import AT_RISK, FAILED, MAY_FAIL, Check, Grade
from torchward.doctor.checks.checkpoint_folder import cause_of_write_error
from torchward.doctor.facts.job import Job
from torchward.doctor.facts.machine import MachineFacts
from torchward.findings import Fix
from torchward.findings.units import format_size

LOW_SPACE = 50_000_000

_LIGHTNING_PACKAGES = frozenset({"lightning", "pytorch_lightning"})


def check_temp_dir(job: Job, machine: MachineFacts) -> Check:
    """Check the folder that the environment names. Python silently uses another if it cannot write there."""
    folder, python, checkpoint = machine.temp_dir, machine.python, machine.checkpoint
    path, free = folder.path, folder.space.free
    write_errno = folder.write_errno if folder.exists else errno.ENOENT
    if write_errno is not None:
        fact = f"{path}: {os.strerror(write_errno)}"
        cause = cause_of_write_error(folder, write_errno)
        if python.temp_dir is None:
            return _problem(job, fact, cause, FAILED, "Python finds no temporary folder that it can write in.")
        return _problem(job, fact, cause, AT_RISK, f"Temporary files will go to {python.temp_dir}, not to {path}.")
    if python.socket_error is not None and job.workers != 0 and not job.platforms & {"macos", "windows"}:
        summary = f"DataLoader workers cannot hand over their batches: no socket can be made in {path}."
        grade = FAILED if job.stated_loader.workers else AT_RISK
        return _problem(job, f"{path}: {python.socket_error}", "loader-timeout", grade, summary)
    if not folder.space.total:
        return Check("temp-dir", f"{path} is writable")
    fact = f"{path} is writable, with {format_size(free)} free"
    if checkpoint and free < checkpoint.largest_file and _LIGHTNING_PACKAGES & python.environment.packages.keys():
        size = format_size(checkpoint.largest_file)
        summary = f"Lightning writes each checkpoint in {path} first, and {size} will not fit."
        return _problem(job, fact, "disk-full", MAY_FAIL, summary)
    if free < LOW_SPACE:
        summary = f"Only {format_size(free)} is left for temporary files in {path}."
        return _problem(job, fact, "disk-full", MAY_FAIL, summary)
    return Check("temp-dir", fact)


def _problem(job: Job, fact: str, cause: str, grade: Grade, summary: str) -> Check:
    """Suggest another TMPDIR for every cause. The catalogue's fixes are about checkpoint folders."""
    command = (
        r"mkdir C:\tmp; $env:TMPDIR='C:\tmp'" if "windows" in job.platforms else "mkdir -p ~/tmp && export TMPDIR=~/tmp"
    )
    fix = Fix("Point TMPDIR at a short path on a disk that has room.", command)
    return Check("temp-dir", fact, "TMPDIR").with_own_fixes(cause, grade, summary, [fix])
