"""Can `torch.compile` and extensions be built and cached here? Many jobs compile nothing, so these only warn."""

import os
from collections.abc import Iterator

from torchward.causes import for_errno
from torchward.causes.compatibility import numbers
from torchward.doctor.check import AT_RISK, MAY_FAIL, Check, skipped
from torchward.doctor.facts.caches import Cache
from torchward.doctor.trials import Setup
from torchward.findings import Fix
from torchward.findings.units import format_size

_LITTLE_SPACE = 1_000_000_000
_SHARED = frozenset(
    {"nfs", "nfs4", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb3", "wekafs", "panfs", "fuse.glusterfs"}
)


def check_toolchain(setup: Setup) -> Iterator[Check]:
    if (tools := setup.facts.toolchain) is None:
        return
    conda = Fix("Without root, take one from conda-forge.", "conda install -c conda-forge cxx-compiler")
    if "windows" in setup.job.platforms:
        install = [Fix("Install Visual Studio's C++ build tools, and work in their Developer PowerShell.")]
    elif "macos" in setup.job.platforms:
        install = [Fix("Install Apple's command line tools.", "xcode-select --install")]
    else:
        install = [Fix("Install a compiler. On Debian and Ubuntu:", "sudo apt-get install build-essential"), conda]
    if "slurm" in setup.job.platforms:
        install = [Fix("Load the cluster's compiler.", "module load gcc"), conda]
    if tools.cxx_error:
        variable, fact = "CXX", f"{tools.cxx}: {tools.cxx_error}"
    else:
        variable, fact = "CC", "no C compiler" if tools.cc is None and "triton" in setup.python.packages else ""
    if fact:
        if value := setup.facts.variables.get(variable):
            install.insert(0, Fix(f"{variable} is set to {value}. Name a working compiler, or unset it."))
        summary = "torch.compile and C++ extensions will fail, because there is no working compiler."
        yield Check("compiler", fact).with_own_fixes("build-toolchain", MAY_FAIL, summary, install)
    else:
        yield Check("compiler", f"{tools.cxx} compiles C++17")

    if tools.has_python_h:
        yield Check("headers", f"Python.h is in {tools.include}")
    else:
        package = "python{}.{}-dev".format(*setup.python.version)
        fix = Fix("Install Python's headers. On Debian and Ubuntu:", f"sudo apt-get install {package}")
        summary = "torch.compile and C++ extensions will fail, because Python's headers are missing."
        check = Check("headers", f"no Python.h in {tools.include}")
        yield check.with_own_fixes("build-toolchain", MAY_FAIL, summary, [fix])

    if cuda := setup.torch["cuda"]:
        yield _check_nvcc(setup, cuda, tools.nvcc, tools.cuda_home)


def _check_nvcc(setup: Setup, cuda: str, nvcc: str | None, home: str | None) -> Check:
    conda = f"-c conda-forge cuda-version={cuda}" if numbers(cuda) >= (12,) else f"-c nvidia/label/cuda-{cuda}.0"
    fixes = [
        Fix(f"If the machine has the CUDA {cuda} toolkit, set CUDA_HOME to its folder."),
        Fix(
            "Otherwise install its compiler.",
            f"conda install {conda} cuda-toolkit" if numbers(cuda) >= (11, 3) else None,
        ),
    ]
    if nvcc is None:
        if "deepspeed" not in setup.python.packages:
            return skipped("nvcc", "no CUDA toolkit, which only CUDA extensions need")
        summary = "DeepSpeed builds its operations with nvcc, and there is none."
        return Check("nvcc", "no CUDA toolkit").with_own_fixes("build-toolchain", MAY_FAIL, summary, fixes)
    check = Check("nvcc", f"CUDA {nvcc} in {home}", "nvcc --version")
    if numbers(nvcc)[:1] == numbers(cuda)[:1]:
        return check
    summary = f"CUDA extensions will not build: nvcc is {nvcc}, and torch is built for CUDA {cuda}."
    return check.with_own_fixes("build-toolchain", MAY_FAIL, summary, fixes)


def check_caches(setup: Setup) -> Iterator[Check]:
    for name, compiled in (("compile-cache", True), ("download-cache", False)):
        caches = [cache for cache in setup.facts.caches if cache.compiled == compiled]
        if problems := [(cache, *problem) for cache in caches if (problem := _problem(cache))]:
            yield _warn(name, *problems[0], [cache.variable for cache, *_ in problems])
        elif caches:
            yield Check(name, f"{', '.join(cache.folder.path for cache in caches)}: writable, with room")


def _problem(cache: Cache) -> tuple[str, str] | None:
    """Return what is wrong with a cache, and the cause that a job would then meet if it only downloads."""
    folder = cache.folder
    if folder.blocking_file:
        return f"cannot be made, because {folder.blocking_file} is not a folder", "missing-directory"
    if folder.write_errno:
        return f"cannot be written: {os.strerror(folder.write_errno)}", for_errno(folder.write_errno) or "disk-full"
    if folder.space.total and folder.space.free < _LITTLE_SPACE:
        return f"has only {format_size(folder.space.free)} free", "disk-full"
    if cache.compiled and folder.mount and "noexec" in folder.mount.options:
        return "is mounted noexec, so what is compiled there cannot be loaded", "compile-cache"
    if cache.compiled and folder.type in _SHARED:
        return f"is on {folder.type}, where the nodes of a job race to replace the same files", "compile-cache"
    return None


def _warn(name: str, cache: Cache, problem: str, cause: str, variables: list[str]) -> Check:
    check = Check(name, f"{cache.folder.path} {problem}", cache.variable)
    text = f"Set {' and '.join(variables)} to a writable folder with room"
    shared = cache.compiled and cache.folder.type in _SHARED and not cache.folder.write_errno
    command = " ".join(f"{variable}=/tmp/$USER/{variable.split('_')[0].lower()}" for variable in variables)
    fix = Fix(f"{text}{' on a local disk' if cache.compiled else ''}.", f"export {command}" if shared else None)
    kind = "compiled kernels" if cache.compiled else "downloads"
    summary = f"The cache for {kind}, {cache.folder.path}, {problem}."
    grade = AT_RISK if cache.folder.write_errno else MAY_FAIL
    return check.with_own_fixes("compile-cache" if cache.compiled else cause, grade, summary, [fix])
