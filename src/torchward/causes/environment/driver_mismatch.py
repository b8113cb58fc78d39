from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.compatibility import choose_build, oldest_driver
from torchward.causes.environment import DRIVER_SYMBOLS, OPTIONAL, install_torch
from torchward.causes.signs import certain, likely

_UPDATED = r"(?i)library version mismatch|RM.?VERSION.?MISMATCH|API mismatch|nvmlInit|display driver|forward compat"
_COMPAT = r"display driver|forward compat|COMPAT_NOT|SYSTEM_DRIVER"
_NEWER_CODE = r"PTX|kernel image is invalid|Unsupported \.version"


def _driver_cuda(situation: Situation) -> tuple[int, int] | None:
    """torch prints the newest CUDA that the driver supports, such as 11040 for 11.4, and not the driver's version."""
    found = situation.find(r"found version (\d{4,5})\b")
    return (int(found) // 1000, int(found) % 1000 // 10) if found else None


def _details(situation: Situation) -> Iterator[str]:
    if cuda := _driver_cuda(situation):
        yield f"The driver supports CUDA up to {cuda[0]}.{cuda[1]}, and this torch was built for a later one."
    elif situation.find(_NEWER_CODE):
        yield "This kernel was compiled by a newer CUDA than the driver supports."


def _fixes(situation: Situation) -> Iterator[Fix]:
    cuda, wanted = _driver_cuda(situation), situation.find(r"cuda>=(\d\d\.\d{1,2})")
    series = oldest_driver(wanted or str(cuda[0] + 1 if cuda else ""))
    later = f" to series {series} or later" if series and not wanted else f" to one for CUDA {wanted}" * bool(wanted)
    update = Fix(f"Update the NVIDIA driver on the host{later}, and reboot.")
    if situation.find(_UPDATED):
        reboot = Fix(
            "If the driver was updated, its old kernel module is still loaded. Reboot, or restart the container if the "
            "host has been rebooted. This shows both versions:",
            situation.shell("cat /proc/driver/nvidia/version; ldconfig -p | grep libcuda.so | xargs ls -lL 2>&-"),
        )
        if situation.find(_COMPAT):
            yield update
            yield Fix(
                "In a container, take the image's `cuda/compat` folder out of LD_LIBRARY_PATH and /etc/ld.so.conf.d, "
                "so that the host's libcuda is used."
            )
        yield reboot
        return
    if situation.says("Error 500"):
        yield Fix(
            "Update Docker Desktop, or the NVIDIA Container Toolkit. Older ones do not pass on all of a new driver."
        )
        return
    if situation.says("API call is not supported", "undefined symbol", "FunctionNotFound"):
        yield update
        yield Fix("Or install a release of the package that failed that is built for an older CUDA.")
        return
    if wanted or situation.says("container", "compatibility mode"):
        yield Fix("Use an image for the CUDA version that the host's driver supports.", situation.shell("nvidia-smi"))
    elif situation.says("Triton Error"):
        yield from situation.set_variables(
            "Have Triton compile with the ptxas of a CUDA toolkit that the driver supports.",
            TRITON_PTXAS_PATH="/usr/local/cuda/bin/ptxas",
        )
    elif cuda is None:
        yield install_torch(situation, "Install the build of torch that this driver runs, then its extensions again.")
    elif build := choose_build(driver_cuda=cuda[0]):
        text = f"Install torch {build.torch} for CUDA {build.cuda}, which this driver runs."
        yield install_torch(situation, text, build.torch, build.cuda)
    yield update


CAUSE = Cause(
    id="driver-mismatch",
    summary="The GPU driver does not fit this build of torch, or its own libraries.",
    explanation="""Each CUDA build of torch needs a driver of some minimum version. And after an update of the driver,
    its libraries do not work with the old kernel module until the machine is restarted.""",
    signs=(
        certain(
            "The NVIDIA driver on your system is too old",
            "forward compatibility was attempted on non supported HW",
            "unsupported display driver / cuda driver combination",
            "provided PTX was compiled with an unsupported toolchain",
            "API call is not supported in the installed CUDA driver",
            "unsatisfied condition: cuda>=",
            "unsatisfied condition: driver>=",
            "compatibility mode is UNAVAILABLE",
            "NVRM: API mismatch",
            "cudaErrorUnsupportedPtxVersion",
            "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
        ),
        certain(
            "Driver/library version mismatch",
            "CUDA driver version is insufficient for CUDA runtime",
            "NVML/RM version mismatch",
            "NVMLError_LibRmVersionMismatch",
            "NVML_ERROR_LIB_RM_VERSION_MISMATCH",
            "cudaErrorInsufficientDriver",
            "cudaErrorCallRequiresNewerDriver",
            "cudaErrorSystemDriverMismatch",
            "hipErrorInsufficientDriver",
            "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH",
            "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE",
            "don't match with driver version",
            unless=OPTIONAL,
        ),
        likely("Error 500: named symbol not found", "error 803", "error 804", given=("cudaGetDeviceCount",)),
        likely(
            "device kernel image is invalid",
            "a PTX JIT compilation failed",
            unless=OPTIONAL,
            or_else=("gpu-unsupported",),
        ),
        likely(
            "nvmlInit_v2_() INTERNAL ASSERT FAILED",
            "Can't find nvmlDevice",
            *DRIVER_SYMBOLS,
            "NVMLError_FunctionNotFound",
            "Unsupported .version #; current version is",
            "requires CUDA driver # or later",
            "NVIDIA driver * is too old",
            "CUDA driver is too old",
            unless=OPTIONAL,
        ),
    ),
    fixes=_fixes,
    details=_details,
    traits=Trait.SETUP,
    later_errors=r"CUDA|\bGPU|NCCL|implemented for 'Half'",
)
