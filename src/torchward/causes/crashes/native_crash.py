from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.environment import failed_package
from torchward.causes.signs import IN_WORKER, NOT_AN_EVENT, Priority, likely, signal
from torchward.findings.shell import command_line

_GDB = ("gdb", "-batch", "-ex", "run", "-ex", "bt", "--args")


def _fixes(situation: Situation) -> Iterator[Fix]:
    if (package := failed_package(situation)) == "torch":
        yield Fix("It crashed in a call of torch. Try another release, in a new environment, with a current driver.")
    elif package:
        yield Fix(f"It crashed in a call of {package}. Install a build of it that fits this torch, or another release.")
    if not situation.trace and not situation.under_run:
        yield from situation.set_variables(
            "Have the crash print the Python line that it was on.", PYTHONFAULTHANDLER="1"
        )
    yield Fix("Look for packages that do not fit torch or the driver.", situation.shell("torchward doctor"))
    if situation.on("macos"):
        yield from situation.set_variables("If two libraries bring OpenMP, one thread avoids it.", OMP_NUM_THREADS="1")
    elif not situation.on("windows"):
        command = situation.job.command
        is_python = command and "python" in command[0].rpartition("/")[2]
        yield Fix(
            "To see which native library it was in, run the job under gdb and ask for a backtrace.",
            command_line((*_GDB, *command), windows=False) if is_python else None,
        )


CAUSE = Cause(
    id="native-crash",
    summary="A process crashed in native code, without a Python exception.",
    explanation="""A compiled library touched memory that is not its own, or aborted. The usual reasons are a package
    that was built for another torch, two libraries that bring the same runtime, or a bug in an extension or a driver.
    Under `torchward run`, the finding shows the Python line that the process was on.""",
    signs=(
        likely(
            signal("SEGV"),
            "Segmentation fault (core dumped)",
            "double free or corruption",
            "free(): invalid",
            "Windows fatal exception: access violation",
            "corrupted size vs. prev_size",
            signal("FPE"),
            "Signal: Segmentation fault",
            "Segfault encountered",
            "SIGSEGV received at",
            "SIGSEGV: segmentation violation",
            "SIGSEGV (0xb) at pc",
            "segfault at * ip ",
            "EXC_BAD_ACCESS",
            "exception: access violation",
            "Windows fatal exception: stack overflow",
            "free(): double free detected",
            "free(): corrupted",
            "malloc(): corrupted",
            "malloc(): invalid",
            "malloc(): memory corruption",
            "malloc(): mismatching",
            "malloc(): unaligned",
            "malloc(): unsorted",
            "malloc_consolidate():",
            "malloc: Heap corruption detected",
            "Incorrect checksum for freed object",
            "sysmalloc: Assertion",
            "realloc(): invalid",
            "munmap_chunk(): invalid pointer",
            "corrupted double-linked list",
            "pointer being freed was not allocated",
            "stack smashing detected",
            "buffer overflow detected",
            "pure virtual method called",
            "Memory access fault by GPU node",
            unless=(IN_WORKER, "encountered in worker"),
            priority=Priority.SIDE_EFFECT,
        ),
        # A library that aborts has usually said why, and so have the ranks that time out.
        likely(
            signal("ABRT"),
            signal("TRAP"),
            "Aborted (core dumped)",
            unless=(IN_WORKER,),
            priority=Priority.LAST_RESORT,
        ),
        likely(
            signal("ABRT"),
            given=("exitcode", "process # terminated", "SIGABRT) received by PID"),
            unless=(IN_WORKER,),
            or_else=("collective-timeout",),
            priority=Priority.LAST_RESORT,
        ),
        likely(
            "Segmentation fault",
            "Fatal Python error:",
            unless=(*NOT_AN_EVENT, IN_WORKER, "in worker", "error: init_", "Py_Initialize", "error: Bus error"),
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    traits=Trait.BREAKS_PROCESS,
    follows=("worker-crash", Trait.FORK_HAZARD),
    restart_helps=True,
)
