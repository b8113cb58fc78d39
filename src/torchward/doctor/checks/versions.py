"""Does the job's Python have a package version that is known to kill jobs or lose checkpoints?"""

from collections.abc import Callable
from dataclasses import dataclass

from torchward.causes import Situation
from torchward.doctor.check import AT_RISK, MAY_FAIL, Check, Grade
from torchward.doctor.facts.job import Job
from torchward.findings import Fix
from torchward.host.packages import Environment, release


@dataclass(frozen=True)
class _KnownBug:
    package: str
    since: str
    fixed_in: str
    fix_needs_python: tuple[int, int]
    cause: str
    effect: str
    grade: Callable[[Job, Environment, bool], Grade | None]
    """Takes the arguments of `check_versions`, and returns None if the bug cannot affect the job."""


def _grade_matplotlib_fork_hook(job: Job, environment: Environment, allocations_count: bool) -> Grade | None:
    """The hook needs `os.register_at_fork`, new in 3.7. The crash is known from macOS, where 3.7 still forks."""
    if environment.version < (3, 7) or "windows" in job.platforms or job.workers == 0:
        return None
    return AT_RISK if "macos" in job.platforms and environment.version < (3, 8) else MAY_FAIL


_BUGS = (
    _KnownBug(
        "matplotlib",
        since="3.1.1",
        fixed_in="3.3",
        fix_needs_python=(3, 6),
        cause="fork-unsafe",
        effect="closes its font files in a forked child, which can abort DataLoader workers that start after a plot",
        grade=_grade_matplotlib_fork_hook,
    ),
    _KnownBug(
        "numpy",
        since="0",
        fixed_in="1.23",
        fix_needs_python=(3, 8),
        cause="numpy-zero-size-bug",
        effect="allocates memory for empty arrays: 4 GiB for float32 of shape (2**30, 0)",
        grade=lambda job, environment, allocations_count: AT_RISK if allocations_count else MAY_FAIL,
    ),
    _KnownBug(
        "safetensors",
        since="0",
        fixed_in="0.8",
        fix_needs_python=(3, 10),
        cause="unsafe-overwrite",
        effect="empties the old file before it writes the new one, so a failed save loses both",
        grade=lambda *_: MAY_FAIL,
    ),
)


def check_versions(job: Job, environment: Environment, *, allocations_count: bool) -> list[Check]:
    """Check each installed package that has had a known bug. `allocations_count`: untouched memory is limited too."""
    installed = (bug for bug in _BUGS if bug.package in environment.packages)
    return [_check(job, environment, bug, bug.grade(job, environment, allocations_count)) for bug in installed]


def _check(job: Job, environment: Environment, bug: _KnownBug, grade: Grade | None) -> Check:
    version = environment.packages[bug.package]
    check = Check(bug.package, version, bug.package)
    if not release(bug.since) <= release(version) < release(bug.fixed_in):
        return check
    if grade is None:
        return Check(bug.package, f"{version}, whose known bug this job cannot meet")
    situation = Situation(job.platforms, offer_upgrade=False)  # Plain `pip` may be another Python's.
    python = job.program(environment.python)
    upgrade = Fix(f"Upgrade {bug.package}.", f'{python} -m pip install --upgrade "{bug.package}>={bug.fixed_in}"')
    if environment.version < bug.fix_needs_python:
        upgrade = Fix(
            "Move to Python {}.{} or later, which {} {} needs.".format(*bug.fix_needs_python, bug.package, bug.fixed_in)
        )
    summary = f"{bug.package} {version} {bug.effect}."
    return check.with_finding(bug.cause, grade, summary, situation, fixes=[upgrade])
