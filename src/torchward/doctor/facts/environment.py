"""Facts about the job's torch and what it depends on. A child process gathers them, so that a crash is one of them."""

import json
import os
import re
import sys
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchward.doctor.facts import probe
from torchward.doctor.facts.caches import Cache, find_caches
from torchward.doctor.facts.toolchain import Toolchain, read_toolchain
from torchward.host.packages import Environment
from torchward.host.programs import run_program

PACKAGES = ("numpy", "torchvision", "torchaudio", "triton", "flash_attn", "xformers", "bitsandbytes")
PROBE_TIMEOUT_SECONDS = 300  # A first import from a network file system, then a context on each of eight GPUs.
_DRIVER_TIMEOUT_SECONDS = 30

_WITH_OPENMP = {"scikit_learn": "sklearn", "faiss_cpu": "faiss", "faiss_gpu": "faiss", "lightgbm": "", "xgboost": ""}
_SMI_ROW = re.compile(r"^(\d[\d.]*), *([^,\n]+?)(?:, *(\d+)\.(\d))?\r?$", re.MULTILINE)


@dataclass(frozen=True)
class Trial:
    """The result of one step of `probe.py`.

    Attributes:
        error: The traceback, or the last output of a process that died. Empty if the step worked.
        exit_code: Set if the process died in this step. It is negative for a signal.
        timed_out: The step was still running at the time limit.
    """

    value: Any = None
    error: str = ""
    exit_code: int | None = None
    timed_out: bool = False

    @property
    def failed(self) -> bool:
        return bool(self.error) or self.exit_code is not None or self.timed_out


@dataclass(frozen=True)
class Driver:
    """What `nvidia-smi` says: the driver's version and each GPU's name and compute capability, or else its `error`."""

    version: str = ""
    gpus: tuple[tuple[str, int | None], ...] = ()
    error: str = ""


@dataclass(frozen=True)
class EnvironmentFacts:
    """`trials` is keyed by step, and is empty without torch. `driver` is None without `nvidia-smi`."""

    trials: Mapping[str, Trial] = field(default_factory=dict)
    driver: Driver | None = None
    nvidia_on_bus: bool = False
    amd_device_usable: bool | None = None  # Whether /dev/kfd can be opened. None if there is none.
    variables: Mapping[str, str] = field(default_factory=dict)
    toolchain: Toolchain | None = None
    caches: tuple[Cache, ...] = ()

    def trial(self, step: str) -> Trial | None:
        """Return the trial of a step, with any arguments, if it was taken."""
        return next((trial for name, trial in self.trials.items() if f"{name} ".startswith(f"{step} ")), None)


def read_environment(python: Environment) -> EnvironmentFacts:
    """Import torch and its packages in `python`, and run a small operation on each GPU."""
    names = {name.removesuffix("_windows").removeprefix("pytorch_").removesuffix("_rocm") for name in python.packages}
    others = [module or name for name, module in _WITH_OPENMP.items() if name in python.packages]
    packages = [f"package {name}" for name in PACKAGES if name in names]
    trials = _take(python.python, ["torch", "cpu", "devices", *packages, " ".join(["openmp", *others])])
    if "ModuleNotFoundError: No module named 'torch'\n" in trials["torch"].error:
        return EnvironmentFacts()
    if (found := trials.get("devices")) and found.value and found.value["devices"]:
        trials |= _take(python.python, [f"operation {gpu['device']}" for gpu in found.value["devices"]])
    torch = trials["torch"].value
    return EnvironmentFacts(
        trials,
        _read_driver(),
        nvidia_on_bus=_nvidia_on_bus(),
        amd_device_usable=os.access("/dev/kfd", os.R_OK | os.W_OK) if os.path.exists("/dev/kfd") else None,
        variables=dict(os.environ),
        toolchain=read_toolchain(torch["include"], os.environ) if torch else None,
        caches=find_caches(names, os.environ),
    )


def _take(python: str, steps: list[str]) -> dict[str, Trial]:
    """Take the steps in one process. After a crash, take the rest in another, unless torch itself does not work."""
    trials: dict[str, Trial] = {}
    while remaining := [step for step in steps if step not in trials]:
        trials |= _run_probe(python, remaining)
        if any(trial.timed_out or (trial.failed and step in ("torch", "cpu")) for step, trial in trials.items()):
            break
    return trials


def _run_probe(python: str, steps: list[str]) -> dict[str, Trial]:
    environ = {**os.environ, "CUDA_CACHE_DISABLE": "1"}
    with ExitStack() as stack:
        with suppress(OSError):  # Some imports make these folders. The caches have a check of their own.
            scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            environ |= dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), os.path.abspath(scratch))
        source = Path(probe.__file__).read_text("utf-8")
        output, exit_code = run_program([python, "-B", "-c", source, *steps], PROBE_TIMEOUT_SECONDS, environ)
    trials, step, printed = {}, None, ""
    for line in output.splitlines():
        if not line.startswith(probe.MARK):
            printed += f"{line}\n"
            continue
        with suppress(ValueError):
            keys = json.loads(line.removeprefix(probe.MARK))
            if "step" in keys:
                step, printed = keys["step"], ""
            elif step is not None:
                error = keys.get("error", "")
                trials[step], step = Trial(keys.get("value"), error and printed + error), None
    if step or not trials:
        trials[step or steps[0]] = Trial(error=printed.strip(), exit_code=exit_code, timed_out=exit_code is None)
    return trials


def _read_driver() -> Driver | None:
    for fields in ("driver_version,name,compute_cap", "driver_version,name"):  # Before 510 there is no compute_cap.
        try:
            command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
            output, exit_code = run_program(command, _DRIVER_TIMEOUT_SECONDS)
        except OSError:
            return None
        if rows := _SMI_ROW.findall(output):
            gpus = tuple((name, int(major + minor) if major else None) for _, name, major, minor in rows)
            return Driver(rows[0][0], gpus)
        if exit_code is None:
            return Driver(error=f"nvidia-smi gave no answer in {_DRIVER_TIMEOUT_SECONDS} seconds")
    return Driver(error=output.strip() or "No devices were found")


def _nvidia_on_bus() -> bool:
    """Whether the machine has an NVIDIA GPU, which a container sees here even if it was not given the GPU."""
    with suppress(OSError):
        return sys.platform == "linux" and any(
            (device / "vendor").read_text().strip() == "0x10de" and (device / "class").read_text().startswith("0x03")
            for device in Path("/sys/bus/pci/devices").iterdir()
        )
    return False
