from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.environment import OPTIONAL, install_torch
from torchward.causes.signs import RAISED, asserting, certain, likely

_CPU_BUILD = (
    r"not compiled with|attribute '?_cuda_|not linked with|CUDA support|NCCL built in|ATen_cuda|dummy base|aten::|\+cpu"
)
_BUSY = r"busy or unavailable|DevicesUnavailable|exclusive-thread"
_NOT_READY = r"not yet initialized|SystemNotReady|SYSTEM_NOT_READY"
_STUCK = r"(?i)unknown error|Error 999"
_NO_RUNTIME = r"device driver|runtime name|nvidia-container"
_HIDDEN = r"CUDA_VISIBLE_DEVICES'\]: (\d[\d,]{0,40})"


def _details(situation: Situation) -> Iterator[str]:
    if situation.says("NCCL built in"):
        yield "This build of torch has no NCCL. Only the GPU builds for Linux do."
    elif situation.find(_CPU_BUILD):
        yield "This build of torch has no support for that kind of GPU, whatever the machine has."
    elif devices := situation.find(_HIDDEN):
        yield f"CUDA_VISIBLE_DEVICES was {devices}."


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.says("NCCL built in") and situation.on("windows", "macos"):
        yield Fix("Use the gloo backend on this system.", 'torch.distributed.init_process_group("gloo")')
    elif situation.on("macos"):
        yield Fix(
            'A Mac has no CUDA. Use Apple\'s GPU, and replace each `.cuda()` and "cuda" with this device.',
            'device = torch.device("mps" if torch.backends.mps.is_available() else "cpu")',
        )
    elif situation.find(_BUSY):
        yield Fix(
            "See which process holds the GPU. In the compute mode Exclusive_Process, it serves only one.",
            situation.shell("nvidia-smi -q -d COMPUTE,PIDS"),
        )
        yield Fix("Or let processes share it.", situation.shell("sudo nvidia-smi -c DEFAULT"))
    elif situation.find(_NOT_READY):
        yield Fix(
            "GPUs that are joined by NVSwitch need NVIDIA's Fabric Manager, in exactly the driver's version. Start it.",
            situation.shell("sudo systemctl enable --now nvidia-fabricmanager"),
        )
    elif situation.find(_NO_RUNTIME):
        yield Fix(
            "Install the NVIDIA Container Toolkit on the host, and register it with the container runtime.",
            situation.shell("sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker"),
        )
    else:
        yield from _find_a_gpu(situation)
        yield Fix(
            "To run without a GPU, choose the device by what is there.",
            'device = torch.device("cuda" if torch.cuda.is_available() else "cpu")',
        )


def _find_a_gpu(situation: Situation) -> Iterator[Fix]:
    if situation.on("colab", "kaggle"):
        yield Fix("Choose a GPU in the notebook's runtime settings.")
    if situation.find(_CPU_BUILD):
        backend = "xpu" if situation.says("XPU", "xpu") else "auto"
        yield install_torch(situation, "Install the build of torch for this machine's GPU.", backend=backend)
        return
    if situation.find("NVML: Unknown Error"):
        yield Fix("Restart the container. It loses its GPUs when systemd reloads on the host.")
    elif situation.find(_STUCK):
        yield Fix(
            "Reload the driver's memory module, which a suspend can leave broken, or reboot.",
            situation.shell("sudo rmmod nvidia_uvm && sudo modprobe nvidia_uvm"),
        )
    if situation.on("slurm"):
        yield Fix("Ask Slurm for a GPU. A login node usually has none.", "#SBATCH --gpus=1")
    elif situation.on("lsf"):
        yield Fix("Ask LSF for a GPU.", '#BSUB -gpu "num=1"')
    elif situation.on("kubernetes"):
        yield Fix("Ask for a GPU in the container's spec.", "resources: {limits: {nvidia.com/gpu: 1}}")
    elif situation.on("sagemaker", "vertex"):
        yield Fix("Choose a machine type that has a GPU, and an image that is built for GPUs.")
    elif situation.on("compose"):
        yield Fix("Give the service the GPUs, as `docker run --gpus all` does.", "gpus: all")
    elif situation.on("docker"):
        yield Fix("Start the container with `docker run --gpus all`.")
    if situation.says("No CUDA GPUs", "no CUDA-capable", "No HIP GPUs", "device="):
        yield Fix(
            "See whether CUDA_VISIBLE_DEVICES, which the script may set itself, names a GPU that is not there. "
            "They count from 0.",
            situation.shell("nvidia-smi -L"),
        )
    if situation.says("HIP", "ROCm", "AMD"):
        yield Fix("See whether ROCm lists the GPU. Your user must be in the groups render and video.", "rocminfo")
    else:
        yield Fix("Check the driver, the GPUs and the build of torch.", situation.shell("torchward doctor"))


CAUSE = Cause(
    id="no-usable-gpu",
    summary="The job asked for a GPU, and torch can use none here.",
    explanation="""This torch was built without GPU support, the machine has no working driver, another process holds
    the GPU, or the job was not given one: by the scheduler, the container runtime or `CUDA_VISIBLE_DEVICES`.""",
    signs=(
        certain(
            "Torch not compiled with CUDA enabled",
            "Found no NVIDIA driver on your system",
            "No CUDA GPUs are available",
            "No HIP GPUs are available",
            "no CUDA-capable device is detected",
            "CUDA-capable device(s) is/are busy or unavailable",
            "Torch not compiled with XPU enabled",
            "all CUDA-capable devices are busy or unavailable",
            "no ROCm-capable device is detected",
            "No XPU devices are available",
            "module torch._C has no attribute _cuda_setDevice",
            "module torch._C has no attribute _cuda_getDevice",
            "PyTorch is not linked with support for * devices",
            "without ATen_cuda library",
            "ProcessGroupNCCL is only supported with GPUs",
            "could not select device driver * with capabilities",
            "invalid runtime name: nvidia",
            "nvidia-container-cli: initialization error",
            "nvidia-container-cli: device error",
            "NVIDIA-SMI has failed because it couldn't communicate",
            "GPU access blocked by the operating system",
            "exclusive-thread device already in use",
            "device doesn't have valid Grid license",
            unless=OPTIONAL,
        ),
        # torch only warns of these in `is_available()`, which then returns False.
        likely(
            "Unexpected error from cudaGetDeviceCount",
            "Unexpected error from hipGetDeviceCount",
            "CUDA unknown error - this may be due to an incorrectly set up",
            "CUDA driver initialization failed",
            "system not yet initialized",
            unless=("out of memory",),
            or_else=("driver-mismatch", "gpu-fault"),
        ),
        likely(
            "Failed to initialize NVML: Unknown Error",
            "Failed to initialize NVML: Insufficient Permissions",
            "Driver Not Loaded",
            "CUDA driver is a stub library",
            "cudaErrorNoDevice",
            "cudaErrorDevicesUnavailable",
            "No device of requested type available",
            "Expected a cuda device, but got: cpu",
            "hipErrorNoDevice",
            "CUDA_ERROR_NO_DEVICE",
            "CUDA_ERROR_SYSTEM_NOT_READY",
            "MPS client failed to connect to the MPS control daemon",
            "Unable to open /dev/kfd",
            "cuda runtime error (#) : unknown error at *THCGeneral",
            "Distributed package doesn't have NCCL built in",
            "Torch is not able to use GPU",
            "Could not run aten::empty* with arguments from the CUDA backend",
            "Could not run aten::empty* with arguments from the MPS backend",
            "Stream requires CUDA support",
            "type torch.cuda.*Tensor not available",
            "Tried to instantiate dummy base class",
            "No supported gpu backend found",
            "CUDAAccelerator can not run on your system",
            "GPUAccelerator can not run on your system",
            "MPSAccelerator can not run on your system",
            "GPUs requested but none are available",
            "But your machine only has: []",
            "no visible CUDA devices on this machine",
            "Unable to proceed, no GPU resources available",
            "Failed to infer device type",
            "module torch._C has no attribute _cuda_",
            "CUDA is required but not available for bitsandbytes",
            "Total available GPUs 0 is less",
            "XPU device count is zero",
            "libcudart functions unavailable",
            "CTranslate2 package was not compiled with CUDA",
            "0 active drivers ([])",
            "CUDA unavailable, invalid device",
            "Invalid CUDA *device*requested",
            "can only be used on CUDA",
            "mixed precision requires a GPU",
            "A GPU is needed for",
            "Cannot access accelerator device when none is available",
            "The MPS backend is supported on MacOS",
            "MPS backend is only supported on",
            unless=(*OPTIONAL, "torch.cuda.is_available(): True"),
        ),
        # Scripts say it in their own words, and often only print it before they use the CPU.
        likely(
            "CUDA is not available",
            "CUDA not available",
            "CUDA unavailable",
            "CUDA is unavailable",
            "CUDA is required",
            "CUDA device not found",
            "No CUDA device",
            "No CUDA GPU",
            "GPU is not available",
            "GPU not available",
            "GPU is required",
            "GPU not found",
            "No GPU found",
            "No GPUs found",
            "No GPU detected",
            "No GPU available",
            "No GPUs available",
            "No GPU is available",
            "No GPU or XPU found",
            "No NVIDIA GPU",
            "No CUDA-compatible",
            "No CUDA-capable",
            "No CUDA-enabled",
            "No available GPU",
            "CUDA was requested but",
            "CUDA requested but",
            "Only GPU * is supported",
            "only supports GPUs",
            "requires a GPU",
            "requires a CUDA GPU",
            "requires a CUDA device",
            "requires a CUDA-",
            "requires an NVIDIA GPU",
            "Megatron requires CUDA",
            "cannot find any torch accelerator",
            "only works on NVIDIA GPUs",
            "torch.cuda.is_available() should be True",
            "torch.cuda.is_available() is False",
            during=(RAISED,),
            unless=(*OPTIONAL, "bitsandbytes", "capabilit", "Ampere", "GPU with"),
        ),
        likely("AssertionError", given=asserting("torch.cuda.is_available()", "torch.cuda.device_count() > 0")),
        likely("No devices were found", unless=OPTIONAL, or_else=("gpu-fault",)),
    ),
    fixes=_fixes,
    details=_details,
    traits=Trait.SETUP,
    follows=("device-unavailable", "driver-mismatch", "gpu-fault", "cuda-after-fork"),
    later_errors=r"CUDA|\bGPU|implemented for 'Half'",
)
