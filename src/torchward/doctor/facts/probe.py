"""Try out torch and its packages. The job's Python runs this file's text, so it keeps to the syntax of Python 3.6.

The arguments are the steps to take. Each step prints a line when it starts and another when it ends, so that a crash
is known by the step that did not end.
"""

import ctypes
import json
import os
import re
import sys
import sysconfig
import traceback
import warnings
from contextlib import suppress
from importlib import import_module
from typing import Any

MARK = "torchward-probe:"


def _torch() -> Any:
    import torch

    triton = None
    with suppress(Exception):
        requirements = import_module("importlib.metadata").requires("torch")
        triton = next(re.finditer(r"^triton ?\(?[=~]=([\d.]+)", "\n".join(requirements), re.MULTILINE)).group(1)
    return {
        "triton": triton,
        "version": str(torch.__version__),
        "cuda": torch.version.cuda,
        "hip": getattr(torch.version, "hip", None),
        "include": sysconfig.get_paths()["include"],
    }


def _cpu() -> Any:
    import torch

    torch.nn.functional.conv2d(torch.ones(1, 3, 16, 16), torch.ones(4, 3, 3, 3))
    return float((torch.ones(256, 256) @ torch.ones(256, 256)).sum())


def _devices() -> Any:
    import torch

    if not (torch.version.cuda or getattr(torch.version, "hip", None)):
        mps = getattr(torch.backends, "mps", None)
        xpus = torch.xpu.device_count() if hasattr(torch, "xpu") else 0
        names = ["mps"] if mps and mps.is_available() else [f"xpu:{index}" for index in range(xpus)]
        return {"devices": [{"device": name, "name": name} for name in names]}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.init()  # Unlike `is_available`, this says why there is no GPU.
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    devices = [
        {"device": f"cuda:{index}", "name": gpu.name, "capability": 10 * gpu.major + gpu.minor}
        for index, gpu in enumerate(gpus)
    ]
    return {"devices": devices, "architectures": torch.cuda.get_arch_list()}


def _operation(device: str) -> Any:
    """Run one kernel each of torch's own, of the BLAS library and of cuDNN or MIOpen."""
    import torch

    image = torch.ones(1, 3, 16, 16, device=device)
    features = torch.nn.functional.conv2d(image, torch.ones(4, 3, 3, 3, device=device)).reshape(4, -1)
    return float((features @ features.t()).sum())


def _package(name: str) -> Any:
    import torch

    module = import_module(name)
    if name == "numpy":
        torch.from_numpy(module.ones(2)).numpy()
    elif name == "torchvision":
        module.ops.nms(torch.ones(1, 4), torch.ones(1), 0.5)
    elif name == "xformers":  # It only logs that its extension did not load.
        error = getattr(sys.modules.get("xformers._cpp_lib"), "_cpp_library_load_exception", None)
        if error is not None:
            raise ImportError(str(error))
    elif name == "bitsandbytes" and torch.cuda.is_available():  # It, too, fails only when it is used.
        import_module("bitsandbytes.functional").quantize_blockwise(torch.ones(64, device="cuda"))


def _openmp(*names: str) -> Any:
    """Import the packages that are known to bring an OpenMP runtime, and list the libraries that are then loaded."""
    for name in names:
        with suppress(Exception):
            import_module(name)
    with suppress(ImportError):
        square = import_module("numpy").ones((256, 256))
        square.dot(square)
    _cpu()
    if sys.platform == "darwin":
        system = ctypes.CDLL(None)
        system._dyld_get_image_name.restype = ctypes.c_char_p
        return [os.fsdecode(system._dyld_get_image_name(index)) for index in range(system._dyld_image_count())]
    with suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        return sorted({line.rstrip("\n").split(None, 5)[-1] for line in maps if "omp" in line})
    return None


def _say(**keys: Any) -> None:
    sys.stderr.flush()
    print("\n" + MARK + json.dumps(keys), flush=True)


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if entry]
    with suppress(ImportError):
        resource = import_module("resource")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for step in sys.argv[1:]:
        function, *arguments = step.split()
        _say(step=step)
        try:
            _say(value=globals()["_" + function](*arguments))
        except Exception:
            _say(error=traceback.format_exc())
            if step == "torch":
                break
