import re
from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import HALF_BUILT_OBJECT, RAISED, Priority, certain, likely
from torchward.findings.units import parse_size

_SIZE = r"(\d{1,20}(?:\.\d+)?) ?(?:bytes|([KMGT]i?B))"
_AMOUNTS = {
    "asked": f"Tried to allocate {_SIZE}",
    "total": f"total capaci?ty of {_SIZE}|{_SIZE} total capacity",
    "free": f"{_SIZE} (?:is )?free",
    "used": f"{_SIZE} (?:is allocated by|already allocated)",
    "idle": f"{_SIZE} (?:is reserved by PyTorch but|cached)",
    "reserved": f"{_SIZE} reserved in total",
}
_FRAGMENTED_SHARE = 0.1
_SHARED_SHARE = 0.3


def _amounts(message: str) -> dict[str, int]:
    found = {name: re.search(pattern, message) for name, pattern in _AMOUNTS.items()}
    sizes = {name: parse_size("".join(filter(None, match.groups()))) for name, match in found.items() if match}
    if {"reserved", "used"} <= sizes.keys():
        sizes["idle"] = sizes["reserved"] - sizes["used"]
    return sizes


def _state(sizes: dict[str, int]) -> str | None:
    if not {"asked", "total", "free", "used", "idle"} <= sizes.keys():
        return None
    if sizes["asked"] > sizes["total"]:
        return "oversized"
    if sizes["total"] - sizes["free"] - sizes["used"] - sizes["idle"] > _SHARED_SHARE * sizes["total"]:
        return "shared"
    if sizes["free"] - sizes["asked"] > _FRAGMENTED_SHARE * sizes["total"]:
        return "refused"
    fits = sizes["idle"] + sizes["free"] >= sizes["asked"]
    return "fragmented" if fits and sizes["idle"] >= _FRAGMENTED_SHARE * sizes["total"] else "full"


def _as_torch_prints(size: int) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"


def _details(situation: Situation) -> Iterator[str]:
    sizes = _amounts(situation.message)
    if state := _state(sizes):
        asked, total, used, idle = (_as_torch_prints(sizes[name]) for name in ("asked", "total", "used", "idle"))
        yield {
            "oversized": f"One tensor of {asked} is larger than the whole GPU, {total}.",
            "shared": f"This job's tensors hold only {used} of {total}: something else is using the GPU.",
            "refused": f"It is not full: {asked} was refused with {_as_torch_prints(sizes['free'])} free.",
            "fragmented": f"Its memory is fragmented: {idle} is reserved but unused, in pieces smaller than {asked}.",
            "full": f"It is really full, not fragmented: tensors hold {used} of {total}, and {asked} more is needed.",
        }[state]


def _fixes(situation: Situation) -> Iterator[Fix]:
    state = _state(_amounts(situation.message))
    on_amd = "HIP" in situation.message
    if state == "fragmented":
        expands = "expandable_segments" in situation.message and not situation.on("windows")
        setting = "expandable_segments:True" if expands else "max_split_size_mb:128"
        name = "PYTORCH_HIP_ALLOC_CONF" if on_amd else "PYTORCH_CUDA_ALLOC_CONF"
        assign = '$env:{}="{}"' if situation.on("windows") else "export {}={}"
        yield Fix("Reduce fragmentation in the allocator.", assign.format(name, setting))
    elif state == "oversized":
        yield Fix("Check the shapes on that line: look for an unintended broadcast, or a very long sequence.")
    elif state == "refused":
        yield Fix("Look for a cap on this process: `set_per_process_memory_fraction`, or a partitioned GPU.")
        if situation.on("windows"):
            yield Fix("Windows backs GPU memory with RAM and the paging file. Free some RAM, or enlarge that file.")
    elif state != "full" and "MPS" not in situation.message and not situation.on("macos"):
        yield Fix(
            "See what else is on the GPU, and that each rank has its own.", "rocm-smi" if on_amd else "nvidia-smi"
        )
    if any(word in situation.message for word in ("KV cache", "cache blocks", "GPU memory utilization")):
        yield Fix("Fit vLLM's gpu_memory_utilization to what is free, lower max_model_len, or use more GPUs.")
        return
    yield Fix("Lower the batch size, and accumulate gradients to make up for it.")
    yield Fix("Evaluate under `torch.no_grad()`; train with mixed precision and activation checkpointing.")
    yield Fix("If the weights alone do not fit, use a smaller or quantized model, or shard it over several GPUs.")


CAUSE = Cause(
    id="gpu-oom",
    summary="The GPU's memory ran out.",
    explanation="""The model, its activations and the optimizer's state did not fit. The numbers in the error show
    whether the GPU was really full, used by another process, or only fragmented. Each case has a different fix.""",
    signs=(
        certain(
            "CUDA out of memory",
            "HIP out of memory",
            "XPU out of memory",
            "NPU out of memory",
            "MPS backend out of memory",
            "CUDA error: out of memory",
            "HIP error: out of memory",
            "error (2) : out of memory",
            "error=2 : out of memory",
            "torch.OutOfMemoryError",
            "cuda.OutOfMemoryError",
            "cuda.memory.OutOfMemoryError",
            "OutOfMemoryError: Allocation on device",
            "Allocation on device # would exceed allowed memory",
            "ran out of memory on your GPU",
            "bad_alloc: * CUDA error",
            "Insufficient Memory (00000008",
            "XLA * Ran out of memory in memory space hbm",
            "CUDA_ERROR_OUT_OF_MEMORY",
            "cudaErrorMemoryAllocation",
            "hipErrorOutOfMemory",
            "Cuda failure * out of memory",
            "cudaMalloc* failed * out of memory",
            "[CUDA]: out of memory",
            "CUDA driver error: out of memory",
            "kIOGPUCommandBufferCallbackErrorOutOfMemory",
            "not enough GPU video memory available",
            "OOM when allocating tensor",
            "RESOURCE_EXHAUSTED: * memory",
            "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
            "Tried to allocate * total capac",
        ),
        likely(
            "CUBLAS_STATUS_ALLOC_FAILED",
            "CUDNN_STATUS_ALLOC_FAILED",
            "CUFFT_ALLOC_FAILED",
            "miopenStatusAllocFailed",
            "HIPBLAS_STATUS_ALLOC_FAILED",
            "CUSOLVER_STATUS_ALLOC_FAILED",
            "HSA_STATUS_ERROR_OUT_OF_RESOURCES",
            "Error out of memory at line # in file",
            "CUSPARSE_STATUS_ALLOC_FAILED",
            "DEVICE_ALLOCATION_FAILED",
            "Failed to CUDA calloc",
            "NVML_SUCCESS == r INTERNAL ASSERT FAILED at * CUDACachingAllocator",  # The OOM error on a MIG device.
            "No available memory for the cache blocks",
            "larger than the maximum number of tokens that can be stored in KV cache",
            "larger than the available KV cache memory",
            "Make sure you have enough GPU RAM to fit the quantized model",
            "No executable batch size found",
            "Failed to CUDA malloc",
            "bfc_arena* Failed to allocate memory",
            "RuntimeError: Invalid buffer size: #",
            "Free memory on device * is less than desired",
        ),
        likely("Unable to find a valid cuDNN algorithm to run convolution", priority=Priority.SIDE_EFFECT),
        likely(
            ": out of memory",
            "ran out of memory",
            given=("cuda", "GPU", "VRAM"),
            during=(RAISED,),
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    details=_details,
    traits=Trait.FAILED_ALLOCATION,
    later_errors=rf"{HALF_BUILT_OBJECT}|same device|should be the same|KeyError: '\w*loss",
    runs_out_of=("gpu",),
)
