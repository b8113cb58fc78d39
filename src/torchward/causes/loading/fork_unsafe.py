from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import FORKED, Priority, certain, likely


def _details(situation: Situation) -> Iterator[str]:
    if "close file" in situation.message:
        yield "matplotlib 3.1.1 to 3.2 closes its font files in each process forked after a plot, and aborts it."


def _fixes(situation: Situation) -> Iterator[Fix]:
    if "close file" in situation.message and situation.offer_upgrade:
        yield Fix("Upgrade to matplotlib 3.3 or later.", situation.shell('pip install --upgrade "matplotlib>=3.3"'))
    yield Fix(
        "Start workers with spawn instead of fork.",
        'DataLoader(dataset, num_workers=4, multiprocessing_context="spawn")',
    )
    yield Fix("Or plot, and use threaded libraries, only after the workers have started.")
    yield Fix("Or load data without workers.", "DataLoader(dataset, num_workers=0)")


CAUSE = Cause(
    id="fork-unsafe",
    summary="Workers were forked from a process that had used a library that cannot survive a fork.",
    explanation="""A forked child gets a copy of its parent's locks and open files, but none of its threads. OpenMP, the
    macOS system frameworks, and the font cache of matplotlib 3.1.1 to 3.2 then abort or deadlock. The fault is in the
    parent, not in the worker that dies.""",
    signs=(
        certain(
            "may have been in progress in another thread when fork() was called",
            "objc_initializeAfterForkError",
            "fork() called from a process already using GNU OpenMP",
            "The process has forked and you cannot use this CoreFoundation",
            "THE_PROCESS_HAS_FORKED_AND_YOU_CANNOT_USE",
            "crashed on child side of fork pre-exec",
            "Unable to handle autograd's threading in combination with fork",
            "Attempted to fork from a non-main thread",
            "is not fork-safe",
        ),
        likely(
            "runtime_error: Couldn't close file", "what(): Couldn't close file", "RuntimeError: Couldn't close file"
        ),
        likely("DECRYPTION_FAILED_OR_BAD_RECORD_MAC", "MDB_BAD_RSLOT", during=(FORKED,)),
        likely("OMP: Error *13: Assertion failure at", priority=Priority.SIDE_EFFECT),
    ),
    fixes=_fixes,
    details=_details,
    traits=Trait.FORK_HAZARD,
)
