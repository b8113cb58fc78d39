"""Reading NVIDIA GPUs through NVML, which uses no GPU memory and creates no CUDA context. Needs the `gpu` extra."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torchward.findings.debug import debug


@dataclass(frozen=True)
class Gpu:
    """One GPU, numbered as in nvidia-smi. `processes` maps pids, which in a container may be the host's, to bytes."""

    index: int
    uuid: str
    name: str
    total: int
    used: int
    processes: Mapping[int, int] = field(default_factory=dict)


def read_gpus() -> list[Gpu]:
    """Return the GPUs whose memory can be read: none without a driver or nvidia-ml-py. Only the first call is slow."""
    if (nvml := _nvml()) is None:
        return []
    gpus = []
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetCount()):
            # This fails for a GPU that Slurm gave to another job, that MIG has split, or that has no memory of its own.
            with suppress(nvml.NVMLError):
                gpus.append(_read_gpu(nvml, index))
    return gpus


def visible_gpus(gpus: list[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` selects. Like CUDA, stop at the first entry that matches no GPU."""
    if "CUDA_VISIBLE_DEVICES" not in environ:
        return gpus
    visible = []
    for entry in map(str.strip, environ["CUDA_VISIBLE_DEVICES"].split(",")):
        named = [gpu for gpu in gpus if entry == str(gpu.index) or (entry[:4] == "GPU-" and gpu.uuid.startswith(entry))]
        if len(named) != 1:
            break
        visible += named
    return visible


@functools.cache
def _nvml() -> Any:
    try:
        import pynvml
    except ImportError:
        debug("not reading GPUs, because nvidia-ml-py is not installed")
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        debug("not reading GPUs: %s", error)
        return None
    return pynvml


def _read_gpu(nvml: Any, index: int) -> Gpu:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    memory = nvml.nvmlDeviceGetMemoryInfo(handle)
    processes = {}
    with suppress(nvml.NVMLError):
        processes = {p.pid: p.usedGpuMemory or 0 for p in nvml.nvmlDeviceGetComputeRunningProcesses(handle)}
    return Gpu(
        index, nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), memory.total, memory.used, processes
    )
