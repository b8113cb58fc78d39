"""There is no GPU here: nvidia-ml-py's own structures and errors stand behind stand-ins for its calls."""

from types import SimpleNamespace

import pytest

from torchward.host import gpus
from torchward.host.gpus import Gpu, read_gpus, visible_gpus

THREE = [Gpu(index, f"GPU-{uuid}", "A100", 80, 0) for index, uuid in enumerate(["aa11", "ab22", "cc33"])]


@pytest.mark.parametrize(
    ("setting", "indices"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("2, 0", [2, 0]),
        ("0,-1,1", [0]),
        ("GPU-ab,7", [1]),
        ("GPU-a", []),
        ("MIG-aa11", []),
    ],
)
def test_cuda_visible_devices_is_read_as_cuda_reads_it(setting, indices):
    environ = {} if setting is None else {"CUDA_VISIBLE_DEVICES": setting}
    assert [gpu.index for gpu in visible_gpus(THREE, environ)] == indices


def test_a_gpu_that_cannot_be_read_does_not_hide_the_others(monkeypatch):
    pynvml = pytest.importorskip("pynvml")

    def handle(index):
        if index == 0:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
        return index

    calls = {
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetMemoryInfo": lambda handle: pynvml.c_nvmlMemory_t(total=80, free=50, used=30),
        "nvmlDeviceGetUUID": lambda handle: "GPU-ab22",
        "nvmlDeviceGetName": lambda handle: "A100",
        "nvmlDeviceGetComputeRunningProcesses": lambda handle: [SimpleNamespace(pid=9, usedGpuMemory=None)],
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, name, call)
    monkeypatch.setattr(gpus, "_nvml", lambda: pynvml)
    assert read_gpus() == [Gpu(1, "GPU-ab22", "A100", 80, 30, {9: 0})]
