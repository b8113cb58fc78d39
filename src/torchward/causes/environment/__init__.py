"""Causes in the installed software: drivers, builds of torch, native libraries and compilers."""

import re

from torchward.causes import Fix, Situation
from torchward.causes.compatibility import install_command
from torchward.causes.signs import WARNED

TORCH_PACKAGES = ("torch", "torchvision", "torchaudio")

OPTIONAL = (
    WARNED,
    "dlerror:",
    "stream_executor",
    "failed call to cuInit",
    "TF-TRT",
    "Failed to load image Python extension",
    "Could not load the custom kernel",
    "Failed to load */torchao/",
    "[E:onnxruntime*TryGetProviderInfo",
)
"""For `unless`: a library looks for something that it can do without, as TensorFlow does when it is imported."""

DRIVER_SYMBOLS = (
    "libcuda.so*: undefined symbol",
    *(f"undefined symbol: {name}" for name in ("nvml", "cuTensorMap", "cuGreenCtx", "cuLaunchKernelEx", "cuGetProc")),
)
"""A package calls a function that only a newer driver has."""


def install_torch(
    situation: Situation,
    text: str,
    torch: str | None = None,
    backend: str = "auto",
    packages: tuple[str, ...] = TORCH_PACKAGES,
) -> Fix:
    """Return the fix of installing builds of `packages` that fit each other. See `install_command`."""
    return Fix(text, situation.shell(install_command(torch, backend, packages)))


def failed_package(situation: Situation) -> str | None:
    """Return the installed package that the message names a file of, or else the one that raised the error."""
    for text, index in ((situation.message, 0), (situation.trace, -1)):
        if found := re.findall(r"-packages[/\\]+([A-Za-z]\w{0,60})(?:[/\\]|\.[\w.-]*\.(?:so|pyd))", text):
            return str(found[index])
    return None
