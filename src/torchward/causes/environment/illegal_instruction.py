from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.environment import failed_package
from torchward.causes.signs import NOT_AN_EVENT, WARNED, Priority, certain, likely, signal


def _fixes(situation: Situation) -> Iterator[Fix]:
    package = failed_package(situation)
    if situation.on("macos"):
        yield Fix(
            "On Apple silicon, use a Python for arm64 and not one that Rosetta translates. This shows which it is:",
            situation.shell('python -c "import platform; print(platform.machine())"'),
        )
    arm = Fix(
        "On an ARM board, such as a Raspberry Pi or a Jetson, try another release of torch: some need a newer core. "
        "If `import numpy` crashes too, set OPENBLAS_CORETYPE=ARMV8."
    )
    if is_arm := situation.says("aarch64") or situation.raised_in("aarch64"):
        yield arm
    if package not in (None, "torch"):
        yield Fix(f"Build {package} from source on this machine, or install a build of it for older processors.")
    else:
        yield from situation.set_variables(
            "Keep torch's kernels to the basic instructions. If that works, try avx2 and AVX2 for more speed.",
            ATEN_CPU_CAPABILITY="default",
            ONEDNN_MAX_CPU_ISA="SSE41",
            MKL_ENABLE_INSTRUCTIONS="SSE4_2",
        )
    if package is None and not situation.under_run:
        yield from situation.set_variables("Have the crash print which package it was in.", PYTHONFAULTHANDLER="1")
    if not (is_arm or situation.is_here or situation.on("windows", "macos")):
        yield arm
    yield Fix(
        "See which instructions the processor has. A virtual machine may hide some, and a package that was compiled on "
        "another node may need more.",
        None if situation.on("windows", "macos") else situation.shell("lscpu"),
    )


CAUSE = Cause(
    id="illegal-instruction",
    summary="A library uses instructions that this CPU does not have.",
    explanation="""A compiled package was built for a newer CPU than this one, for example with AVX2 or AVX-512. Virtual
    machines and emulators often hide such instructions, and a cluster's nodes can differ.""",
    signs=(
        likely(
            signal("ILL"),
            "Illegal instruction (core dumped)",
            "SIGILL: illegal instruction",
            "Signal: Illegal instruction",
            "EXC_BAD_INSTRUCTION",
            "EXCEPTION_ILLEGAL_INSTRUCTION",
            "trap invalid opcode",
            "valgrind: Unrecognised instruction",
            or_else=("native-crash",),
        ),
        certain(
            "instructions, but these aren't available on your machine",
            "instructions, which your CPU and/or operating system do not support",
            "NumPy was built with baseline optimizations",
            "CPU does not support x86-64-v",
            "CPU ISA level is lower than required",
            "This system does not meet the minimum requirements for use of the Intel",
            unless=(WARNED,),
        ),
        likely(
            "Illegal instruction",
            unless=(*NOT_AN_EVENT, "was encountered", "CUDA", "Xid", "Warp", "HSA_"),
            or_else=("native-crash",),
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    traits=Trait.BREAKS_PROCESS,
    follows=(Trait.FORK_HAZARD,),
    explains=("worker-crash",),
)
