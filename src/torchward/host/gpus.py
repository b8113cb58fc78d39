"""NVIDIA GPUs through NVML, which takes no GPU memory and starts no CUDA context. Needs the `gpu` extra."""

import functools
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Gpu:
    """`index` is nvidia-smi's. `processes` maps a pid to its bytes; in a container the pids may be the host's."""

    index: int
    uuid: str
    name: str
    total: int
    used: int
    processes: Mapping[int, int] = field(default_factory=dict)


def read_gpus() -> list[Gpu]:
    """Every GPU whose memory can be read: none without the driver or nvidia-ml-py. Only the first call is slow."""
    if (nvml := _nvml()) is None:
        return []
    gpus = []
    with suppress(nvml.NVMLError):
        for index in range(nvml.nvmlDeviceGetCount()):
            with suppress(nvml.NVMLError):  # Another job's under Slurm, split by MIG, or with no memory of its own.
                gpus.append(_read_gpu(nvml, index))
    return gpus


def visible_gpus(gpus: list[Gpu], environ: Mapping[str, str]) -> list[Gpu]:
    """Those that `CUDA_VISIBLE_DEVICES` leaves to a job. Like CUDA, this stops at the first entry that names none."""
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
        return None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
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
