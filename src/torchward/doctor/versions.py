"""Does the job's Python hold a release that is known to kill jobs or lose checkpoints?"""

from collections.abc import Callable
from dataclasses import dataclass

from torchward import causes
from torchward.causes import Situation
from torchward.doctor.check import AT_RISK, MAY_FAIL, Check, Grade
from torchward.doctor.job import Job
from torchward.findings import Fix
from torchward.host.packages import Environment, release


@dataclass(frozen=True)
class Exposure:
    """What decides whether a bug can bite. `allocations_count`: memory is refused even if it is never touched."""

    job: Job
    python: tuple[int, ...]
    allocations_count: bool


@dataclass(frozen=True)
class _Bug:
    package: str
    since: str
    fixed_in: str
    fix_needs_python: tuple[int, int]
    cause: str
    effect: str
    grade: Callable[[Exposure], Grade | None]


def _grade_at_fork_hook(exposure: Exposure) -> Grade | None:
    """The hook needs `os.register_at_fork`, new in 3.7. The crash is known from macOS, where 3.7 still forks."""
    job = exposure.job
    if exposure.python < (3, 7) or "windows" in job.platforms or job.workers == 0:
        return None
    return AT_RISK if "macos" in job.platforms and exposure.python < (3, 8) else MAY_FAIL


_BUGS = (
    _Bug(
        "matplotlib",
        since="3.1.1",
        fixed_in="3.3",
        fix_needs_python=(3, 6),
        cause="fork-unsafe",
        effect="closes its font files in a forked child, which can abort DataLoader workers that start after a plot",
        grade=_grade_at_fork_hook,
    ),
    _Bug(
        "numpy",
        since="0",
        fixed_in="1.23",
        fix_needs_python=(3, 8),
        cause="numpy-zero-size-bug",
        effect="allocates memory for empty arrays: 4 GiB for float32 of shape (2**30, 0)",
        grade=lambda exposure: AT_RISK if exposure.allocations_count else MAY_FAIL,
    ),
    _Bug(
        "safetensors",
        since="0",
        fixed_in="0.8",
        fix_needs_python=(3, 10),
        cause="unsafe-overwrite",
        effect="empties the old file before it writes the new one, so a failed save loses both",
        grade=lambda exposure: MAY_FAIL,
    ),
)


def check_versions(job: Job, environment: Environment, *, allocations_count: bool) -> list[Check]:
    """One check for each installed package that has had such a release."""
    exposure = Exposure(job, environment.version, allocations_count)
    return [_check(bug, environment, exposure) for bug in _BUGS if bug.package in environment.packages]


def _check(bug: _Bug, environment: Environment, exposure: Exposure) -> Check:
    version = environment.packages[bug.package]
    check = Check(bug.package, version, bug.package)
    if not release(bug.since) <= release(version) < release(bug.fixed_in):
        return check
    if (grade := bug.grade(exposure)) is None:
        return Check(bug.package, f"{version}, whose known bug this job cannot meet")
    situation = Situation(exposure.job.platforms)
    python = ("& " if situation.on("windows") else "") + situation.quoted(environment.python)
    upgrade = Fix(f"Upgrade {bug.package}.", f'{python} -m pip install --upgrade "{bug.package}>={bug.fixed_in}"')
    if environment.version < bug.fix_needs_python:
        upgrade = Fix(
            "Move to Python {}.{} or later, which {} {} needs.".format(*bug.fix_needs_python, bug.package, bug.fixed_in)
        )
    summary = f"{bug.package} {version} {bug.effect}."
    # The catalogue's own upgrade would go to whichever pip is first on the PATH.
    others = [fix for fix in causes.get(bug.cause).fixes(situation) if "pip install" not in (fix.command or "")]
    return check.finds(bug.cause, grade, summary, situation, fixes=[upgrade, *others], catalogue_fixes=False)
