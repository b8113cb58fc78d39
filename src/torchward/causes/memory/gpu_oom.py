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
_SMALLEST_VLLM_SHARE = 0.2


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


def _vllm_fixes(situation: Situation) -> Iterator[Fix]:
    """vLLM takes the share `gpu_memory_utilization` of the GPU, and gives its KV cache what the weights leave of it."""
    message = situation.message
    if found := re.search(r"device[^(]{0,20}\((\d{1,6}\.\d+)/([1-9]\d{0,5}\.\d+) GiB\)", message):
        share = int(100 * float(found[1]) / float(found[2]) - 1) / 100
        if share >= _SMALLEST_VLLM_SHARE:
            yield Fix("Lower vLLM's gpu_memory_utilization to what is free.", f"--gpu-memory-utilization {share}")
        yield Fix("Stop the other processes that use this GPU, or choose another.", situation.shell("nvidia-smi"))
    elif situation.says("KV cache", "cache blocks"):
        if fits := re.search(r"(?:maximum model length is |stored in KV cache \()(\d{1,9})", message):
            yield Fix("Lower vLLM's max_model_len to what its cache can hold.", f"--max-model-len {fits[1]}")
        yield Fix("Raise vLLM's gpu_memory_utilization, if the GPU has memory to spare, or lower max_model_len.")
    else:
        yield Fix("Lower vLLM's gpu_memory_utilization, to leave room for all that is not its weights and its cache.")
        yield Fix("Lower max_num_seqs and max_model_len, or set enforce_eager, which saves the CUDA graphs' memory.")
    yield Fix("Spread the model over more GPUs with tensor_parallel_size, or use a quantized one.")


def _allocator_fixes(situation: Situation, state: str | None) -> Iterator[Fix]:
    on_amd = situation.says("HIP", "hipError", "miopen", "HSA_")
    if situation.says("MPS backend"):
        yield from situation.set_variables(
            "Lift torch's cap on MPS memory. macOS then swaps, so the Mac may freeze if the job is far too large.",
            PYTORCH_MPS_HIGH_WATERMARK_RATIO="0.0",
        )
    elif state == "fragmented":
        expands = situation.says("expandable_segments") and not situation.on("windows")
        setting = "expandable_segments:True" if expands else "max_split_size_mb:128"
        name = "PYTORCH_HIP_ALLOC_CONF" if on_amd else "PYTORCH_CUDA_ALLOC_CONF"
        yield from situation.set_variables("Reduce fragmentation in the allocator.", **{name: setting})
    elif state == "oversized" or situation.says("Invalid buffer size"):
        yield Fix("Check the shapes on that line: look for an unintended broadcast, or a very long sequence.")
    elif state == "refused":
        yield Fix("Look for a cap on this process: `set_per_process_memory_fraction`, or a partitioned GPU.")
        if situation.on("windows"):
            yield Fix("Windows backs GPU memory with RAM and the paging file. Free some RAM, or enlarge that file.")
    elif state == "shared" or not (state or situation.says("OutOfMemoryError", "Tried to") or situation.on("macos")):
        # An error that is not from torch's allocator usually means that the GPU was taken before the job began.
        tool = "rocm-smi" if on_amd else "xpu-smi ps" if situation.says("XPU", "UR_RESULT") else "nvidia-smi"
        yield Fix("Stop what else is on the GPU, or choose a free one. Give each rank its own.", situation.shell(tool))


def _fixes(situation: Situation) -> Iterator[Fix]:
    state = _state(_amounts(situation.message))
    in_vllm = situation.raised_in("/vllm/") or situation.says("KV cache", "cache blocks", "utilization", "cumem_alloc")
    if in_vllm and not situation.raised_in("load_model"):
        yield from _vllm_fixes(situation)
        return
    if situation.raised_in("pin_memory") and not situation.says("Tried to allocate"):
        where = (
            'Set "pin_memory": false for DeepSpeed\'s offload' if situation.on("deepspeed") else "Pass pin_memory=False"
        )
        yield Fix(f"{where}. What ran out is pinned main memory, which CUDA also reports as out of memory.")
    elif situation.raised_in("torch/serialization.py"):
        load = f'torch.load({situation.path_in_python}, map_location="cpu")'
        yield Fix("Load the checkpoint onto the CPU. Otherwise it goes to the GPU that saved it, on every rank.", load)
    yield from _allocator_fixes(situation, state)
    if situation.on("vllm") and not in_vllm:
        yield Fix("If vLLM shares this GPU, lower its gpu_memory_utilization: it takes that share in advance.")
    smaller_model = Fix(
        "If the weights alone do not fit, use a smaller or quantized model, or shard it over more GPUs."
    )
    weights_failed = in_vllm or situation.raised_in("module.py:_apply", ":from_pretrained")
    if weights_failed:
        yield smaller_model
    yield Fix("Lower the batch size, the sequence length or the image size. Accumulate gradients to make up for it.")
    if situation.on("deepspeed"):
        offload = '"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}'
        yield Fix("Have DeepSpeed shard more, or move the optimizer's state to main memory.", offload)
    if situation.on("notebook"):
        yield Fix("Earlier cells and this error still hold tensors. Delete them, or save and restart the kernel.")
    yield Fix("Evaluate under `torch.no_grad()`; train with mixed precision and activation checkpointing.")
    if not weights_failed:
        yield smaller_model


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
            unless=("AutoBatch: Using",),  # Ultralytics tries batch sizes until one fails.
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
            "CUDA failed with error out of memory",
            "Not enough memory. Please try to increase --mem-fraction-static",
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
