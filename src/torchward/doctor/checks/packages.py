"""Do the packages that are compiled against torch work with this one, and do they share one OpenMP runtime?"""

import os
import re
from collections.abc import Iterator

from torchward.causes import Situation, compatibility
from torchward.causes.compatibility import numbers
from torchward.doctor.check import MAY_FAIL, WILL_FAIL, Check, skipped
from torchward.doctor.facts.environment import PACKAGES
from torchward.doctor.trials import Setup, last_words
from torchward.findings import Fix

# Two copies of GNU's libgomp get along, and most wheels bring their own. Intel's and LLVM's runtimes do not.
_RUNTIME = re.compile(r"lib(iomp5|omp|gomp)(?:md)?[-.\w]*\.(?:so|dylib)[.\d]*")
_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '(\w+)'\s*$")


def check_packages(setup: Setup) -> Iterator[Check]:
    torch = setup.torch["version"]
    for name in PACKAGES:
        if (trial := setup.facts.trial(f"package {name}")) is None:
            continue
        label = f"{name} {setup.python.packages.get(name, '')}".strip()
        title = f"with-{name.replace('_', '-')}"
        if (missing := _MISSING_MODULE.search(trial.error)) and not _is_built_for_torch(missing[1], name):
            fix = Fix("See which requirements are missing.", f"{setup.job.program(setup.python.python)} -m pip check")
            summary = f"{label} does not import, because the module {missing[1]} is not installed."
            yield Check(title, last_words(trial), "python").with_own_fixes("missing-library", WILL_FAIL, summary, [fix])
        elif trial.failed:
            yield setup.failed(
                title, f"Using {label} with torch {torch}", trial, "binary-mismatch", _fixes(setup, name)
            )
        elif name == "triton":
            yield _check_triton(setup, Check(title, f"{label} imports"))
        else:
            yield Check(title, f"{label} works with this torch")


def _is_built_for_torch(module: str, package: str) -> bool:
    """A missing part of torch, Triton or the package itself means that their versions do not fit."""
    return module.startswith(("torch", "triton", package))


def _fixes(setup: Setup, name: str) -> list[Fix]:
    torch, pip = setup.torch["version"], f"{setup.job.program(setup.python.python)} -m pip install"
    if name == "numpy":
        if numbers(torch) < (2, 4, 1) and numbers(setup.python.packages.get(name, "")) >= (2,):
            return [Fix("This torch was built for numpy 1.", f'{pip} "numpy<2"')]
        return [Fix("Install numpy again.", f"{pip} --upgrade --force-reinstall numpy")]
    if name == "flash_attn":
        command = f"{pip} --force-reinstall --no-deps --no-cache-dir --no-build-isolation flash-attn"
        return [Fix("Build flash-attn for this torch. It needs a CUDA build of torch.", command)]
    if name == "bitsandbytes":
        return [Fix("Install a bitsandbytes that has a library for this CUDA.", f"{pip} -U --no-deps bitsandbytes")]
    command = setup.install(torch, setup.backend, [name])
    if version := compatibility.matching_version(name, torch):
        return [Fix(f"Install {name} {version.removesuffix('.*')}, in the build that fits this torch.", command)]
    known = f" torchward's table ends at torch {compatibility.NEWEST_TORCH}." if name.startswith("torch") else ""
    return [Fix(f"Keep this torch, and let the installer choose a {name} for it.{known}", command)]


def _check_triton(setup: Setup, check: Check) -> Check:
    """Any Triton imports. The wrong one fails only inside `torch.compile`."""
    needed, version = setup.torch.get("triton"), setup.python.packages.get("triton")
    if not needed or not version or numbers(needed)[:2] == numbers(version)[:2]:
        return check
    fix = Fix("Install that version.", f"{setup.job.program(setup.python.python)} -m pip install triton=={needed}")
    summary = f"torch {setup.torch['version']} asks for triton {needed}, so torch.compile may fail with {version}."
    return check.with_own_fixes("binary-mismatch", MAY_FAIL, summary, [fix])


def check_openmp(setup: Setup) -> Check:
    if (trial := setup.facts.trial("openmp")) is None:
        return skipped("openmp", "an earlier step did not finish")
    if trial.failed:  # The job may never import these packages together.
        action = "Using torch together with the other packages that bring OpenMP"
        return setup.failed("openmp", action, trial, "duplicate-openmp").as_warning()
    if trial.value is None:
        return Check("openmp", "torch and numpy compute in one process")
    runtimes = {path: match[1] for path in trial.value if (match := _RUNTIME.fullmatch(os.path.basename(path)))}
    clashing = [path for path, kind in runtimes.items() if kind != "gomp"]
    if len(clashing) < 2:
        names = ", ".join(sorted({f"lib{kind}" for kind in runtimes.values()}))
        return Check("openmp", f"no runtimes that clash ({names or 'none is loaded'})")
    summary = "Two OpenMP runtimes are loaded, which can abort or deadlock a process that uses both."
    check = Check("openmp", " and ".join(clashing), "python")
    return check.with_finding("duplicate-openmp", MAY_FAIL, summary, Situation(setup.job.platforms, message=check.fact))
