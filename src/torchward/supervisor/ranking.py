"""One ranked list of findings, from what the log shows and what was seen live."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from torchward import causes
from torchward.findings import Finding, root_cause
from torchward.findings.finding import as_warning

AFTERMATH = frozenset({"peer-lost", "collective-timeout", "worker-crash", "loader-timeout", "hang"})
"""What another process's failure looks like from outside it."""

_FORK_SYMPTOMS = frozenset({"worker-crash", "fork-unsafe", "cuda-after-fork"})
_FORK_SUSPECTS = frozenset({"hang", "loader-timeout"})


def ranked(
    logged: Sequence[Finding], live: Sequence[Finding], forks: Sequence[Finding], *, otherwise_explained: bool
) -> list[Finding]:
    """The findings of a failed attempt.

    The guard knows better than the log what a fault was; the log knows better whether the job died of it. So a live
    finding leads only where the log ends in a fault of the same kind, in an aftermath, or in nothing that is
    `otherwise_explained`, as by an ordinary bug.
    """
    root = root_cause(logged)
    fatal, survived = [], []
    for finding in _latest_per_cause(live):
        deadly = root.cause in AFTERMATH or _same_kind(root.cause, finding.cause) if root else not otherwise_explained
        if deadly and finding.severity == "error":
            fatal.append(finding)
        else:
            survived.append(as_warning(finding))
    if root is not None and root.cause in _FORK_SYMPTOMS and not fatal:
        fatal = [replace(f, severity="error", evidence=(*f.evidence, *root.evidence)) for f in forks[-1:]]
    elif root is not None and root.cause in _FORK_SUSPECTS:
        survived += [replace(fork, severity="error", confidence="possible") for fork in forks[-1:]]
    # A log's guess at the same fault (a full disk, where errno says a quota) is settled.
    rest = [f for f in logged if not any(_same_kind(f.cause, known.cause) for known in fatal)]
    findings = {finding.cause: finding for finding in reversed([*fatal, *rest, *survived])}
    order = {finding.cause: None for finding in (*fatal, *rest, *survived)}
    return [findings[cause] for cause in order]


def _latest_per_cause(findings: Iterable[Finding]) -> list[Finding]:
    """Latest first. Of several ranks that fail at the same file, the first to report it stands for all."""
    latest: dict[str, Finding] = {}
    for finding in findings:
        earlier = latest.pop(finding.cause, finding)
        latest[finding.cause] = earlier if earlier.summary == finding.summary else finding
    return list(reversed(latest.values()))


def _same_kind(one: str, other: str) -> bool:
    return one == other or any(
        {one, other} <= {cause.id for cause in causes.group(group)} for group in ("storage", "checkpoint")
    )
