"""Which builds of torch fit which driver, GPU and packages, and the command that installs one.

The sources are the CUDA release notes (minor version compatibility), PyTorch's release build matrix, `torch.cuda`'s
table of architectures, and the requirements that torchvision and torchaudio declare. A function returns None for a
version that is newer than its table.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

Version = tuple[int, ...]

NEWEST_TORCH = "2.13.0"

# The last patch of each release, and the CUDA versions that it was published for.
_RELEASES = {
    NEWEST_TORCH: ("13.0", "13.2", "12.6"),
    "2.12.1": ("13.0", "13.2", "12.6"),
    "2.11.0": ("13.0", "12.8", "12.6"),
    "2.10.0": ("12.8", "13.0", "12.6"),
    "2.9.1": ("12.8", "13.0", "12.6"),
    "2.8.0": ("12.8", "12.9", "12.6"),
    "2.7.1": ("12.6", "12.8", "11.8"),
    "2.6.0": ("12.4", "12.6", "11.8"),
    "2.5.1": ("12.4", "12.1", "11.8"),
    "2.4.1": ("12.1", "12.4", "11.8"),
    "2.3.1": ("12.1", "11.8"),
    "2.2.2": ("12.1", "11.8"),
    "2.1.2": ("12.1", "11.8"),
    "2.0.1": ("11.7", "11.8"),
    "1.13.1": ("11.7", "11.6"),
}

# Since CUDA 11, a program runs on every driver for the same major version of CUDA, and on later ones.
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}

# From each CUDA version on: the oldest compute capability in torch's x86-64 builds, and the newest major one.
_CAPABILITIES = {(11, 0): (37, 8), (11, 8): (37, 9), (12, 0): (50, 9), (12, 8): (75, 12)}


class Build(NamedTuple):
    """A published build of torch, such as `Build("2.7.1", "11.8")`."""

    torch: str
    cuda: str


def numbers(version: str) -> Version:
    """Return up to three leading numbers of a version: `(2, 7, 1)` for `2.7.1+cu118`."""
    match = re.match(r"\d{1,9}(?:\.\d{1,9}){0,2}", version, re.ASCII)
    return tuple(map(int, match[0].split("."))) if match else ()


def oldest_driver(cuda: str) -> int | None:
    """Return the oldest NVIDIA driver series that runs a build for this CUDA version."""
    return _OLDEST_DRIVERS.get((*numbers(cuda), 0)[0])


def cuda_of_driver(driver: str) -> int:
    """Return the newest major version of CUDA in the table that this driver runs, or 10 for a very old driver."""
    return max((cuda for cuda, oldest in _OLDEST_DRIVERS.items() if numbers(driver) >= (oldest,)), default=10)


def has_kernels(architectures: Iterable[str], capability: int) -> bool:
    """Return whether a build with this `torch.cuda.get_arch_list()` runs on a GPU of this capability, such as 86.

    Machine code (`sm_80`) runs on later GPUs of the same major version. PTX (`compute_80`) runs on all later ones.
    """
    built = (re.match(r"(sm|compute)_(\d{1,4})", name) for name in architectures)
    return any(
        int(match[2]) <= capability and (match[1] == "compute" or int(match[2]) // 10 == capability // 10)
        for match in built
        if match
    )


def choose_build(
    torch: str | None = None, *, driver_cuda: int | None = None, capability: int | None = None
) -> Build | None:
    """Choose a build for a driver and a GPU, of the installed release of torch if one fits, or else of the nearest.

    Args:
        torch: The installed version, if it is known.
        driver_cuda: The newest major version of CUDA that the driver runs.
        capability: The GPU's compute capability, such as 86.
    """
    installed = numbers(torch or NEWEST_TORCH)
    order = list(_RELEASES)
    home = next((i for i, release in enumerate(order) if numbers(release)[:2] <= installed[:2]), len(order))
    for _, release in sorted(enumerate(order), key=lambda item: abs(item[0] - home)):
        for cuda in _RELEASES[release]:
            oldest, newest = _CAPABILITIES[max(since for since in _CAPABILITIES if since <= numbers(cuda))]
            fits_gpu = capability is None or (oldest <= capability and capability // 10 <= newest)
            if fits_gpu and (driver_cuda is None or numbers(cuda)[0] <= driver_cuda):
                return Build(release, cuda)
    return None


def matching_version(package: str, torch: str) -> str | None:
    """Return the version of torchvision or torchaudio for this torch, as a pin such as `0.22.*`."""
    major, minor, *_ = (*numbers(torch), 0, 0)
    if not (1, 4) <= (major, minor) <= numbers(NEWEST_TORCH)[:2]:
        return None
    if package == "torchvision":
        return f"0.{minor + (1 if major == 1 else 15)}.*"
    if package == "torchaudio":  # 2.11 is the first release that is not tied to one torch.
        return f"0.{minor}.*" if major == 1 else f"2.{min(minor, 11)}.*"
    return None


def install_command(
    torch: str | None = None, backend: str = "auto", packages: Iterable[str] = ("torch",), python: str = "python"
) -> str:
    """Return a command that installs `packages` again, in builds that fit each other.

    It uses uv, which finds PyTorch's index for a backend by itself.

    Args:
        torch: The version of torch to keep or to install. None takes the newest.
        backend: A CUDA version such as `12.6`, `cpu`, or `auto` for the one that the installed driver runs.
        packages: What to replace. It need not include torch.
        python: The interpreter, quoted for the shell.
    """
    backend = f"cu{backend.replace('.', '')}" if numbers(backend) else backend
    pin = ".".join(map(str, numbers(torch or "")))
    wanted = [f'"torch=={pin}{".*" if pin.count(".") < 2 else ""}"' if pin else "torch"]
    replaced = list(packages)
    for package in (name for name in replaced if name != "torch"):
        version = matching_version(package, pin)
        wanted.append(f'"{package}=={version}"' if version else package)
    options = [f"--torch-backend={backend}", *(f"--reinstall-package={name}" for name in replaced)]
    return f"{python} -m pip install uv; {python} -m uv pip install {' '.join(options + wanted)}"
