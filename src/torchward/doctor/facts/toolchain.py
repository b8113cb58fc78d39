"""The compilers and headers that `torch.compile`, Triton and C++ extensions look for, found as they find them."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from torchward.host.programs import run_program

_TIMEOUT_SECONDS = 30
_DEFAULT_CXX = {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")


@dataclass(frozen=True)
class Toolchain:
    """The build tools of one environment.

    Attributes:
        cxx: The C++ compiler that Inductor would run.
        cxx_error: Why it cannot compile a file that includes the C++ standard library. Empty if it can.
        cc: The C compiler that Triton would run, or None if there is none.
        include: Where Python's headers should be.
        cuda_home: The CUDA toolkit that extensions would be built with.
        nvcc: Its version, or None if it has no compiler.
    """

    cxx: str
    cxx_error: str
    cc: str | None
    include: str
    has_python_h: bool
    cuda_home: str | None = None
    nvcc: str | None = None


def read_toolchain(include: str, environ: Mapping[str, str]) -> Toolchain:
    cxx = environ.get("CXX") or _DEFAULT_CXX
    c_compilers = [environ["CC"].split()[0]] if environ.get("CC", "").strip() else ["gcc", "clang", "cl"]
    on_path = shutil.which("nvcc")
    cuda_home = environ.get("CUDA_HOME") or environ.get("CUDA_PATH")
    cuda_home = cuda_home or (os.path.dirname(os.path.dirname(on_path)) if on_path else "/usr/local/cuda")
    nvcc = None
    with suppress(OSError):
        output, _ = run_program([os.path.join(cuda_home, "bin", "nvcc"), "--version"], _TIMEOUT_SECONDS)
        nvcc = re.search(r"release (\d+\.\d+)", output)
    return Toolchain(
        cxx,
        _compile_error(cxx),
        next(filter(None, map(shutil.which, c_compilers)), None),
        include,
        os.path.exists(os.path.join(include, "Python.h")),
        cuda_home if nvcc else None,
        nvcc[1] if nvcc else None,
    )


def _compile_error(cxx: str) -> str:
    if sys.platform == "win32":
        return "" if shutil.which(cxx) else "not found"
    try:
        command = [*shlex.split(cxx), "-std=c++17", "-fsyntax-only", "-include", "optional", "-x", "c++", os.devnull]
        output, exit_code = run_program(command, _TIMEOUT_SECONDS)
    except FileNotFoundError:
        return "not found"
    except (OSError, ValueError) as error:
        return str(error)
    return (output.strip().partition("\n")[0] or f"exit code {exit_code}") if exit_code else ""
