import re
from collections.abc import Iterator
from errno import ENOMEM

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.memory import less_memory, more_memory
from torchward.causes.signs import SHARING, Priority, certain, errno, likely, winerror
from torchward.findings.units import format_size, parse_size

_BEYOND_ANY_MACHINE = 10**12
_OTHER_MEMORY = (
    "OutOfMemoryError",
    "-memory error",
    "memory errors",
    "shared memory error",
    "MemoryError: * cuda",
    "bad_alloc: * cuda",
    "cuda * MemoryError",
    "ibv_",
    "allocate 0 bytes for an array",
    "allocate 0. bytes for an array",
)


def _requested(situation: Situation) -> int | None:
    found = re.search(r"allocate (\d{1,24}(?:\.\d*)?) ?(?:bytes|([KMGTP]i?B))", situation.message)
    return parse_size(found[1] + (found[2] or "")) if found else None


def _details(situation: Situation) -> Iterator[str]:
    if (requested := _requested(situation)) and "iB" not in situation.message:  # numpy prints a readable size.
        yield f"It asked for {format_size(requested)} at once."


def _fixes(situation: Situation) -> Iterator[Fix]:
    if (_requested(situation) or 0) >= _BEYOND_ANY_MACHINE:
        yield Fix("A request this large is usually a wrong shape or an unintended broadcast: check that line first.")
    for flag, name in (("v", "AS"), ("d", "DATA")):
        if limit := situation.job.limits.get(name):
            text = f"`ulimit -{flag}` allows each process only {format_size(limit[0])}."
            yield from situation.raise_limit(f"{text} Lift that limit.", flag, name)
            if limit[0] == limit[1]:
                yield Fix(f"{text} That is also the hard limit, so start the job from a shell that does not set it.")
            yield from less_memory(situation)
            return
    if situation.on("windows"):
        yield Fix("Close other programs, let Windows manage the paging file's size, and use a 64-bit Python.")
    yield from more_memory(situation)
    if not situation.on("windows", "macos"):
        yield Fix("See how much memory is free, and whether a limit applies.", situation.shell("free -h; ulimit -v"))


CAUSE = Cause(
    id="host-oom",
    summary="The machine refused an allocation of main memory (RAM, not the GPU's).",
    explanation="""The job asked for more memory than was free, or than `ulimit -v` or strict overcommit allows. Forking
    workers from a large process can fail the same way. During a save, this gives the same `unexpected pos` error as a
    full disk.""",
    signs=(
        certain(
            "DefaultCPUAllocator: can't allocate memory",
            "DefaultCPUAllocator: not enough memory",
            "not enough memory: you tried to allocate",
            "posix_memalign* 12 vs 0",
            "Could not allocate bytes object",
            "fatal error: runtime: out of memory",
        ),
        certain(
            "MemoryError",
            "Unable to allocate * for an array with shape",
            "Unable to allocate array with shape",
            "std::bad_alloc",
            "RuntimeError: bad allocation",
            unless=_OTHER_MEMORY,
        ),
        certain(errno(12), unless=(SHARING, "</torch_", "ibv_", "NCCL", "static TLS")),
        certain(winerror(8), winerror(14)),
        likely(
            "memory allocation of # bytes failed",
            "Insufficient memory) Failed to allocate",
            "malloc of size # failed",
            "NCCL WARN Failed to malloc",
            "ObjectStoreFullError",
            "realloc of size # failed",
            "OpenBLAS* Memory allocation still failed",
            "LLVM ERROR: out of memory",
            "malloc: can't allocate region",
            "mach_vm_map(size=#) failed",
            "C error: out of memory",
            "cannot allocate memory for thread-local data",
            "enforce fail at CPUAllocator.cpp",
            "enforce fail at alloc_cpu.cpp * err == 0",
        ),
        likely("failed to map segment from shared object", priority=Priority.LAST_RESORT),
    ),
    fixes=_fixes,
    details=_details,
    follows=("pagefile-too-small", "mmap-limit", "numpy-zero-size-bug"),
    traits=Trait.FAILED_ALLOCATION | Trait.BREAKS_PROCESS,
    errnos=(ENOMEM,),
    runs_out_of=("address-space", "cgroup-memory", "machine-memory"),
    inspect="memory",
)
