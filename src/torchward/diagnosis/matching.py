"""Test one event against every sign in the catalogue."""

import re
from collections.abc import Iterable, Set
from functools import cache, lru_cache

from torchward import causes
from torchward.causes.signs import Fact, Sign, Standing, certain, signal
from torchward.diagnosis.events import Verdict
from torchward.diagnosis.wordings import anchor, position

_STATED = re.compile(r"(?<![\w-])([a-z-]{4,30}) \((warning, )?(certain|likely|possible)\)(?: |$)")
_GRADES = ("certain", "likely", "possible")

CRASHES = frozenset(map(signal, ("SEGV", "ILL", "FPE")))
"""Deaths that are an ordinary bug, unless a sign says more."""

_ECHOES = (
    "ChildFailedError",
    "ProcessRaisedException",
    "ProcessExitedException",
    "process # terminated with",
    "CalledProcessError",
    "returned non-zero exit status",
    "failed (exitcode",
    "exits with return code",
    "Exited with exit code",
    "terminate called after throwing",
    "Caught * in DataLoader worker",
    "Caught * in pin memory thread",
    "Caught * in replica",
    "Pin memory thread exited unexpectedly",
    "CheckpointException",
    "RayTaskError",
    "RayActorError",
    "ActorDiedError",
    "WorkerCrashedError",
    "RemoteTraceback",
    "BrokenProcessPool",
    "TerminatedWorkerError",
    "subprocesses has abruptly died",
    "Engine core initialization failed",
    "EngineDeadError",
    "BrokenPipeError",
    "ConnectionResetError",
    "ConnectionRefusedError",
    "queue.Empty",
    "SystemExit",
    "NCCL error",
    "ncclSystemError",
    "ncclInternalError",
    "ncclUnhandledCudaError",
    "DistBackendError",
    "can only test a child process",
    "No such process",
    "Error executing job with overrides",
)


@cache
def _index() -> tuple[dict[str, list[tuple[str, str, Sign]]], dict[str, list[tuple[str, Sign]]]]:
    """The catalogue's signs by the anchors of their wordings, and by their facts."""
    by_anchor: dict[str, list[tuple[str, str, Sign]]] = {}
    by_fact: dict[str, list[tuple[str, Sign]]] = {}
    for cause in causes.catalogue().values():
        for sign in cause.signs:
            for term in sign.terms:
                if isinstance(term, Fact):
                    by_fact.setdefault(term, []).append((cause.id, sign))
                else:
                    by_anchor.setdefault(anchor(term), []).append((term, cause.id, sign))
    return by_anchor, by_fact


@lru_cache(maxsize=256)
def anchors_in(words: str) -> tuple[str, ...]:
    return tuple(filter(words.__contains__, _index()[0]))


def judge(words: str, limit: int, facts: Set[Fact]) -> Verdict | None:
    """The cause that squeezed text shows, by a term that starts before `limit`."""
    by_anchor, by_fact = _index()
    seen = [(cause, sign, 0) for fact in sorted(facts) for cause, sign in by_fact.get(fact, ())]
    for found in anchors_in(words):
        for wording, cause, sign in by_anchor[found]:
            if (start := position(wording, words)) is not None and start < limit:
                seen.append((cause, sign, len(found)))

    def holds(terms: Iterable[str]) -> bool:
        return any(term in facts if isinstance(term, Fact) else position(term, words) is not None for term in terms)

    fitting = [
        (cause, sign, length)
        for cause, sign, length in seen
        if all(holds(terms) for terms in (sign.given, sign.during) if terms) and not holds(sign.unless)
    ]
    roots = {cause for cause, sign, _ in fitting if sign.standing is Standing.ROOT}
    fitting = [entry for entry in fitting if roots.isdisjoint(causes.get(entry[0]).follows)]
    if not fitting:
        return None
    cause, sign, _ = min(fitting, key=lambda entry: _weakness(entry[1], entry[2]))
    return Verdict(cause, sign)


def _weakness(sign: Sign, length: int) -> tuple[bool, Standing, int, bool, int]:
    """Of two signs in one event, the surer wins, then the one that asked more of it."""
    grade = _GRADES.index(sign.confidence)
    return sign.confidence == "possible", sign.standing, grade, not (sign.given or sign.during), -length


def is_echo(words: str) -> bool:
    """Whether an error only reports that something else failed."""
    return any(position(wording, words) is not None for wording in _ECHOES)


def stated_finding(line: str) -> tuple[Verdict, bool] | None:
    """The verdict in the first line of a finding that torchward printed, and whether it was an error."""
    found = _STATED.search(line, 0, 200)
    if found is None or found[1] not in causes.catalogue():
        return None
    sign = certain()._replace(confidence=found[3])  # type: ignore[arg-type]  # The pattern admits only the grades.
    return Verdict(found[1], sign, stated=True), not found[2]
