"""Does torch import and compute, and does its build fit the driver and each GPU?"""

from collections.abc import Iterator
from typing import Any

from torchward.causes import Situation, compatibility, follows
from torchward.doctor.check import AT_RISK, FAILED, MAY_FAIL, Check, Grade, skipped
from torchward.doctor.facts.environment import Trial
from torchward.doctor.trials import Setup, last_words
from torchward.findings import Fix
from torchward.findings.units import count

_NO_DEVICE = ("No CUDA GPUs are available", "No HIP GPUs are available", "Found no NVIDIA driver")
_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_HIDES_ALL = ("", "-1", "none", "NoDevFiles")


def check_torch(setup: Setup) -> Check:
    for step, action in (("torch", "`import torch`"), ("cpu", "A small operation on the CPU")):
        if (trial := setup.facts.trials[step]).failed:
            reinstall = Fix("Install torch again.", setup.install(setup.torch["version"], setup.backend))
            return setup.failed("torch", action, trial, "binary-mismatch", [reinstall])
    return Check("torch", f"{setup.torch['version']}, {_build(setup)}, imports and computes")


def check_accelerators(setup: Setup) -> Iterator[Check]:
    """Check the driver and each GPU. A trial that worked outranks every table."""
    if (trial := setup.facts.trial("devices")) is None:
        return
    if not (devices := (trial.value or {}).get("devices")):
        yield _without_devices(setup, trial)
        return
    if (driver := setup.facts.driver) and driver.version and setup.torch["cuda"]:
        yield Check("driver", f"{driver.version} runs CUDA {setup.torch['cuda']}", "nvidia-smi")
    for device in devices:
        yield _check_device(setup, device, trial.value.get("architectures", []))


def _check_device(setup: Setup, device: dict[str, Any], architectures: list[str]) -> Check:
    name, capability = device["device"], device.get("capability")
    if (trial := setup.facts.trial(f"operation {name}")) is None:
        return skipped(name, "an earlier step did not finish")
    if not trial.failed:
        return Check(name, f"{device['name']} runs a small operation")
    if (
        setup.torch["cuda"]
        and architectures
        and capability
        and not compatibility.has_kernels(architectures, capability)
    ):
        summary = f"This torch has no kernels for the {device['name']}, which is sm_{capability}."
        check = Check(name, last_words(trial), "python")
        details = [f"It was built for {' '.join(architectures)}."]
        return check.with_own_fixes(
            "gpu-unsupported", FAILED, summary, _other_build(setup, capability), details=details
        )
    return setup.failed(name, f"A small operation on {name} ({device['name']})", trial, "no-usable-gpu")


def _without_devices(setup: Setup, trial: Trial) -> Check:
    facts, driver, cuda = setup.facts, setup.facts.driver, setup.torch["cuda"]
    mask = next((f"{name}={facts.variables[name]}" for name in _MASKS if name in facts.variables), None)
    if mask and mask.partition("=")[2] in _HIDES_ALL:
        return skipped("gpu", f"{mask} hides every GPU")
    if driver and driver.gpus and not cuda:
        check = Check(
            "gpu", f"{count(len(driver.gpus), 'GPU')} ({driver.gpus[0][0]}), but {_build(setup)}", "nvidia-smi"
        )
        summary = "This torch cannot use the machine's GPU, because it was built without CUDA."
        return check.with_own_fixes("no-usable-gpu", AT_RISK, summary, _other_build(setup))
    if driver and driver.version and cuda:
        return _unused_driver(setup, trial, driver.version, mask)
    if setup.torch["hip"] and facts.amd_device_usable is False:
        check = Check("gpu", "/dev/kfd cannot be opened", "ls -l /dev/kfd")
        fix = Fix("Join the groups that may use the GPU, and log in again.", 'sudo usermod -aG render,video "$USER"')
        return check.with_own_fixes("no-usable-gpu", FAILED, "This user may not use the AMD GPU.", [fix])
    found = setup.diagnose(driver.error) if driver and cuda else None
    if driver and found and follows("no-usable-gpu", found.cause):
        return setup.failed("driver", "nvidia-smi", Trial(error=driver.error), "driver-mismatch")
    if trial.failed and not _found_no_device(trial) and (driver or facts.amd_device_usable):
        return setup.failed("gpu", "Starting the GPU", trial, "no-usable-gpu")
    if cuda and facts.nvidia_on_bus:
        said = driver.error if driver else last_words(trial)
        summary = "The machine has an NVIDIA GPU, but no driver for it can be reached from here."
        return _no_gpu(setup, said, MAY_FAIL, summary)
    if cuda and facts.amd_device_usable is not None:
        fix = Fix("To use it, install a build for ROCm.", setup.install(setup.torch["version"], "auto"))
        check = Check("gpu", f"an AMD GPU, but {_build(setup)}", "ls /dev/kfd")
        return check.with_own_fixes("no-usable-gpu", MAY_FAIL, "This torch cannot use an AMD GPU.", [fix])
    said = f" (nvidia-smi: {driver.error.splitlines()[0][:100]})" if driver and driver.error else ""
    return skipped("gpu", f"none found, so jobs run on the CPU{said}")


def _unused_driver(setup: Setup, trial: Trial, driver: str, mask: str | None) -> Check:
    """The driver works and torch has CUDA, but it finds no GPU."""
    cuda = setup.torch["cuda"]
    oldest = compatibility.oldest_driver(cuda)
    if oldest and compatibility.numbers(driver) < (oldest,):
        fixes = [*_other_build(setup), Fix(f"Or have the NVIDIA driver updated to {oldest} or later.")]
        summary = f"This torch is built for CUDA {cuda}, which needs driver {oldest} or later. This is {driver}."
        return Check("driver", last_words(trial), "python").with_own_fixes("driver-mismatch", FAILED, summary, fixes)
    if trial.failed and not _found_no_device(trial):
        unknown = Fix(
            f"torchward's table does not have CUDA {cuda}. Check in its release notes that it runs on {driver}."
        )
        return setup.failed("driver", "Starting CUDA", trial, "driver-mismatch", [] if oldest else [unknown])
    if mask:
        fix = Fix("Name GPUs that `nvidia-smi -L` lists, or unset the variable.", "nvidia-smi -L")
        return Check("gpu", mask, "env").with_own_fixes("no-usable-gpu", FAILED, f"{mask} selects no GPU.", [fix])
    summary = "nvidia-smi shows a GPU, but torch finds none."
    if "Found no NVIDIA driver" in trial.error:
        fix = Fix(
            "torch cannot load libcuda.so.1. Add its folder to LD_LIBRARY_PATH, or start the container with "
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility. This shows whether the loader knows it:",
            "ldconfig -p | grep libcuda.so",
        )
        return Check("gpu", last_words(trial), "python").with_own_fixes("no-usable-gpu", AT_RISK, summary, [fix])
    return _no_gpu(setup, last_words(trial), AT_RISK, summary)


def _no_gpu(setup: Setup, said: str, grade: Grade, summary: str) -> Check:
    check = Check("gpu", said.partition("\n")[0], "python")
    return check.with_finding("no-usable-gpu", grade, summary, Situation(setup.job.platforms, message=said))


def _found_no_device(trial: Trial) -> bool:
    return any(words in trial.error for words in _NO_DEVICE)


def _other_build(setup: Setup, capability: int | None = None) -> list[Fix]:
    """Return how to get a build that fits the driver and the GPU."""
    driver, version = setup.facts.driver, setup.torch["version"]
    capability = capability or (driver.gpus[0][1] if driver and driver.gpus else None)
    driver_cuda = compatibility.cuda_of_driver(driver.version) if driver and driver.version else None
    newest = compatibility.NEWEST_TORCH
    if compatibility.numbers(version)[:2] > compatibility.numbers(newest)[:2]:
        text = f"torchward's table of builds ends at torch {newest}, so let uv look for a build for this driver."
        fixes = [Fix(text, setup.install(version, "auto"))]
    else:
        fixes = []
    if build := compatibility.choose_build(version, driver_cuda=driver_cuda, capability=capability):
        text = f"Install torch {build.torch} for CUDA {build.cuda}, which fits this driver and GPU."
        return [*fixes, Fix(text, setup.install(*build))]
    if driver_cuda and (build := compatibility.choose_build(version, capability=capability)):
        text = (
            f"Have the driver updated to {compatibility.oldest_driver(build.cuda)} or later. Then install this build."
        )
        return [*fixes, Fix(text, setup.install(*build))]
    return [*fixes, Fix(f"No build up to torch {newest} is known to fit. Look for one at pytorch.org/get-started.")]


def _build(setup: Setup) -> str:
    cuda, hip = setup.torch["cuda"], setup.torch["hip"]
    return f"built for CUDA {cuda}" if cuda else f"built for ROCm {hip}" if hip else "a build without CUDA"
