from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.compatibility import choose_build
from torchward.causes.environment import OPTIONAL, failed_package, install_torch
from torchward.causes.signs import RAISED, certain, likely

_CAPABILITY = (
    r"(?:with CUDA capability sm_|(?:is of (?i:cuda)|has compute|with CUDA) capability (?:\(CC\) )?|Value 'sm_"
    r"|Unknown CUDA arch \()(\d{1,3}(?:\.\d)?)"
)
_AMD = r"\bHIP\b|hipError|rocBLAS|gfx\d"
# The architecture in ROCm's builds that stands in for the others of its generation.
_AMD_STAND_INS = {"gfx103": "10.3.0", "gfx110": "11.0.0"}


def _capability(situation: Situation) -> int | None:
    found = situation.find(_CAPABILITY)
    return int(found.replace(".", "")) if found else None


def _details(situation: Situation) -> Iterator[str]:
    if capability := _capability(situation):
        built = situation.find(r"supports CUDA capabilities ((?:sm_\d{2,3} ?){1,20})")
        kernels = f", and this torch has kernels for {built.strip()}" if built else ""
        yield f"The GPU has compute capability {capability / 10}{kernels}."


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.find(r"(?i)fp8|float8|scaled_mm|fp4"):
        yield Fix("Use weights and kernels in 16 bits. This GPU does not compute in that 8-bit or 4-bit format.")
    elif situation.find(r"(?i)bf16|bfloat16"):
        if situation.says("dtype=half"):
            yield Fix("Start vLLM with `--dtype=half`.")
        yield Fix(
            "Use float16 where the GPU lacks bfloat16. With a Trainer, set fp16=True in place of bf16=True.",
            "dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16",
        )
    elif situation.find(r"(?i)flash.?att|is_sm80|hopper/flash"):
        yield Fix('Use torch\'s own attention in place of FlashAttention. In transformers: attn_implementation="sdpa".')
    elif situation.says("float64"):
        yield Fix("Apple's GPUs have no float64. Convert the tensor with `.float()` before you move it.")
    elif situation.says("efficient float16"):
        yield Fix('Pass compute_type="int8" or "float32".')
    elif situation.says("quantization method"):
        yield Fix("Use the model without quantization, or with another method. GPTQ runs on older GPUs than most.")
    elif situation.says("tf32"):
        yield Fix("Turn tf32 off.")
    elif situation.says("triton GPU compiler", "Triton only supports"):
        yield from situation.set_variables("Run without torch.compile.", TORCHDYNAMO_DISABLE="1")
    elif situation.find(_AMD):
        family = situation.find(r"(?:arch ?: |lazy_)(gfx\d{3})\d") or ""
        if version := _AMD_STAND_INS.get(family):
            text = "Have ROCm treat the GPU as the model of its generation that torch is built for."
            yield from situation.set_variables(text, HSA_OVERRIDE_GFX_VERSION=version)
        else:
            yield Fix(
                "Set HSA_OVERRIDE_GFX_VERSION to 10.3.0 for a gfx103x GPU, or 11.0.0 for gfx110x. This shows which:",
                situation.shell("rocminfo | grep gfx"),
            )
        yield Fix("If the processor has a GPU of its own, hide that one with HIP_VISIBLE_DEVICES.")
    elif not situation.find(r"(?i)(?:only|not) support|minimum capab") or situation.find("PyTorch|kernel image|ptxas"):
        yield from _another_build(situation)
    yield Fix("If the job has no setting that avoids these kernels, run it on a GPU that they support.")


def _another_build(situation: Situation) -> Iterator[Fix]:
    capability, package = _capability(situation), failed_package(situation)
    if capability is None:
        if package in ("flash_attn", "xformers", "mmcv", "detectron2", "apex", "bitsandbytes", "deepspeed"):
            yield Fix(f"Build {package} again on this machine, with TORCH_CUDA_ARCH_LIST unset.")
        yield Fix(
            "Compare the GPU with this build. doctor prints the command that installs one that fits.",
            situation.shell("torchward doctor"),
        )
    elif build := choose_build(capability=capability):
        text = f"Install torch {build.torch} for CUDA {build.cuda}, which has kernels for this GPU."
        yield install_torch(situation, text, build.torch, build.cuda)
    else:
        yield Fix("No build that torchward knows fits. Build torch from source, with TORCH_CUDA_ARCH_LIST set.")


CAUSE = Cause(
    id="gpu-unsupported",
    summary="This build has no code for this GPU, or the GPU lacks a feature that the job uses.",
    explanation="""A build of torch or of an extension holds kernels for a fixed list of GPU architectures, and this
    GPU is not among them. Or the GPU is too old for bfloat16, 8-bit floats, FlashAttention or Triton.""",
    signs=(
        certain(
            "no kernel image is available for execution",
            "FlashAttention only supports Ampere",
            "Current CUDA Device does not support bfloat16",
            "too old to be supported by the triton GPU compiler",
            "hipErrorNoBinaryForGpu",
            "only supported on GPUs with compute capability",
            "only supported on CUDA devices with compute capability",
            "is not supported for the current GPU. Minimum capability",
            "Feature * requires .target sm_",
            "type fp8* not supported in this architecture",
            "data type is not supported on CUDA arch",
            "Value sm_* is not defined for option gpu-name",
            "cudaErrorNoKernelImageForDevice",
            "CUDA_ERROR_NO_BINARY_FOR_GPU",
            "_STATUS_ARCH_MISMATCH",
            "is for sm#-sm#, but was built for sm",
            "Unable to find code object for all current devices",
            unless=OPTIONAL,
        ),
        # torch only warns of these, and fails at its first kernel.
        likely(
            "is not compatible with the current PyTorch installation",
            "PyTorch no longer supports this GPU",
            "The current PyTorch install supports CUDA capabilities",
            "Minimum and Maximum cuda capability supported by this version",
            "shows the CCs this version of PyTorch was built for",
        ),
        likely(
            "invalid device function",
            "hipErrorInvalidDeviceFunction",
            "rocBLAS error: Cannot read *TensileLibrary",
            "rocBLAS error: Could not initialize Tensile",
            "HSA_STATUS_ERROR_INVALID_ISA",
            "invalid value for --gpu-architecture",
            "Unknown CUDA arch * or GPU not supported",
            "is not a recognized processor for this target",
            "Your setup doesn't support bf16",
            "Expected is_sm# ",
            "Expected is_sm8x",
            "only supports Ampere",
            "only supported on Ampere",
            "requires Ampere",
            "requires compute capability",
            "is not compatible with devices with SM",
            "hopper/flash_*: invalid argument",
            "do not support efficient float16 computation",
            "bf16 mixed precision requires * a supported device",
            "MPS framework doesn't support float64",
            "cutlassF: no kernel found to launch",
            "Cannot select: intrinsic %llvm.nvvm",
            "Unsupported conversion from bf16 to f16",
            "Error named symbol not found at line",
            "CUBLAS_STATUS_NOT_SUPPORTED*CUDA_R_16BF",
            "BFloat16 is not supported on MPS",
            "Trying to convert BFloat16 to the MPS backend",
            "Trying to convert Float8* to the MPS backend",
            unless=(*OPTIONAL, "in use, disabling"),
        ),
        likely(
            "compute capabilit",
            "CUDA capabilit",
            "device capabilit",
            "device with capability",
            "Ampere",
            "Hopper GPU",
            "Turing GPU",
            "requires sm#",
            "requires sm_#",
            "requires GPUs with sm",
            "bfloat16 support",
            "your GPU is too old",
            "Unsupported CUDA architecture",
            "Unsupported GPU",
            "unsupported architecture",
            given=("support", "require", "needs", "must be", "too old", "too new", "at least"),
            during=(RAISED,),
            unless=(*OPTIONAL, "wasn't build with", "wasn't built", "Error building", "nvcc fatal"),
        ),
    ),
    fixes=_fixes,
    details=_details,
    traits=Trait.SETUP,
    follows=("driver-mismatch",),
    later_errors=r"CUDA (?:error|kernel)|CUDNN_STATUS|CUBLAS_STATUS|cuDNN|cuda runtime error",
)
