"""Can the job use its temporary folder? DataLoader workers keep a socket there, and Lightning whole checkpoints."""

import errno
import os

from torchward.causes import Situation
from torchward.doctor.check import AT_RISK, FAILED, MAY_FAIL, Check, Grade
from torchward.doctor.folder import Folder
from torchward.doctor.footprint import Footprint
from torchward.doctor.job import Job
from torchward.doctor.storage import cause_of_refusal
from torchward.findings import Fix
from torchward.findings.units import format_size
from torchward.host.interpreter import Interpreter

LOW_SPACE = 50_000_000

_STAGES_CHECKPOINTS = frozenset({"lightning", "pytorch_lightning"})


def check_temp_dir(job: Job, folder: Folder, python: Interpreter, footprint: Footprint | None) -> Check:
    """`folder` is the one that the environment names. Python passes over it in silence if it takes no file."""
    path, free = folder.path, folder.space.free
    refusal = folder.refusal if folder.exists else errno.ENOENT
    if refusal is not None:
        fact = f"{path}: {os.strerror(refusal)}"
        cause = cause_of_refusal(folder, refusal)
        if python.temp_dir is None:
            return _finds(job, fact, cause, FAILED, "Python finds no temporary folder that it can write in.")
        return _finds(job, fact, cause, AT_RISK, f"Temporary files will go to {python.temp_dir}, not to {path}.")
    if python.socket_error is not None and job.workers != 0 and not job.platforms & {"macos", "windows"}:
        summary = f"DataLoader workers cannot hand over their batches: no socket can be made in {path}."
        grade = FAILED if job.stated_loader.workers else AT_RISK
        return _finds(job, f"{path}: {python.socket_error}", "loader-timeout", grade, summary)
    if not folder.space.total:
        return Check("temp-dir", f"{path} is writable")
    fact = f"{path} is writable, with {format_size(free)} free"
    if footprint and free < footprint.largest_file and _STAGES_CHECKPOINTS & python.environment.packages.keys():
        summary = (
            f"Lightning writes each checkpoint in {path} first, and {format_size(footprint.largest_file)} will not fit."
        )
        return _finds(job, fact, "disk-full", MAY_FAIL, summary)
    if free < LOW_SPACE:
        return _finds(
            job, fact, "disk-full", MAY_FAIL, f"Only {format_size(free)} is left for temporary files in {path}."
        )
    return Check("temp-dir", fact)


def _finds(job: Job, fact: str, cause: str, grade: Grade, summary: str) -> Check:
    """Whatever the cause, the cure is another folder, and not the catalogue's cures for a checkpoint's."""
    command = (
        r"mkdir C:\tmp; $env:TMPDIR='C:\tmp'" if "windows" in job.platforms else "mkdir -p ~/tmp && export TMPDIR=~/tmp"
    )
    fix = Fix("Point TMPDIR at a short path on a disk that has room.", command)
    check = Check("temp-dir", fact, "TMPDIR")
    return check.finds(cause, grade, summary, Situation(job.platforms), fixes=[fix], catalogue_fixes=False)
