import re
from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.environment import OPTIONAL, failed_package, install_torch
from torchward.causes.signs import RAISED, certain, in_frames, likely, winerror

_LIBRARY = (
    r"([\w.+-]{1,80}\.so[\d.]{0,12}): cannot open"
    r"|(?:not loaded|Error loading|find module):? ['\"]?(?:[^'\"]{0,300}?[/\\])?"
    r"([\w.+-]{1,80}\.(?:dylib|dll|so[\d.]{0,12}))|\b((?:lib|cu|zlib)[\w+-]{1,60}\.(?:so(?:\.\d{1,3})?|dll))"
)
_LOOKING_FOR_FFMPEG = in_frames("while torchaudio tries each version of FFmpeg", r":_find_\w*ffmpeg_extension")
_DRIVER = r"libcuda\.so|libnvidia-|libnvcuvid|nvcuda"
_CUDA = r"(?:lib)?(?:cu(?:dnn|blas|dart|fft|rand|solver|sparse|pti|file)|nccl|nv(?:rtc|JitLink|ToolsExt|shmem))"
_DEBIAN_PACKAGES = {
    r"libGL\.|libglib|libgthread": "libgl1 libglib2.0-0",
    r"libSM|libXext|libXrender|libxcb": "libsm6 libxext6 libxrender1 libxcb1",
    r"libEGL": "libegl1",
    r"libgomp": "libgomp1",
    r"libav(?:util|codec|format|device|filter)|libsw|libtorchcodec": "ffmpeg",
    r"libsndfile": "libsndfile1",
    r"libsox": "libsox-dev",
    r"libopenblas": "libopenblas-dev",
    r"libmpi": "libopenmpi-dev",
    r"libibverbs": "libibverbs1",
    r"libaio": "libaio-dev",
    r"libnuma": "libnuma1",
}
_TRANSLATED = (  # glibc's "cannot open shared object file".
    "无法打开共享对象文件",
    "Kann die Shared-Object-Datei nicht öffnen",
    "Ne peut ouvrir le fichier d'objet partagé",
    "no se puede abrir el fichero del objeto compartido",
    "impossibile aprire il file oggetto condiviso",
    "não é possível abrir arquivo compartilhado",
    "невозможно открыть разделяемый объектный файл",
    "共有オブジェクトファイルを開けません",
    "동적 오브젝트 파일을 열 수 없습니다",
)


def _details(situation: Situation) -> Iterator[str]:
    if situation.says("or one of its dependencies"):
        yield "The file that the message names is usually there. What is missing is a library that it needs."


def _fixes(situation: Situation) -> Iterator[Fix]:
    library = situation.find(_LIBRARY) or "libsndfile" * situation.says("sndfile")
    package = failed_package(situation)
    debian = next((names for pattern, names in _DEBIAN_PACKAGES.items() if re.match(pattern, library)), None)
    if situation.says("libtorchcodec"):
        yield Fix(
            "Install FFmpeg with its shared libraries.", situation.shell('conda install -c conda-forge "ffmpeg<8"')
        )
        yield Fix("Install the release of torchcodec that its README lists for your torch.")
    elif situation.says("FFmpeg extension"):
        yield Fix(
            "Install an FFmpeg that torchaudio knows.", situation.shell('conda install -c conda-forge "ffmpeg<7"')
        )
    elif situation.says("bitsandbytes", "CUDA Setup failed") and not re.match(_DRIVER, library):
        text = "Upgrade bitsandbytes. Each release has libraries for only some versions of CUDA."
        yield Fix(text, situation.shell("pip install -U --no-deps bitsandbytes"))
    elif re.match(_DRIVER, library):
        yield Fix(
            f"{library} comes with the NVIDIA driver, not with torch. Run on a machine that has one, and give a "
            "container its GPUs. If the driver is there, add the folder of libcuda.so.1 to LD_LIBRARY_PATH."
        )
    elif re.match(r"libtorch|libc10|libcaffe2", library) and package != "torch":
        yield Fix(
            f"Import torch before {package or 'the extension'}. If that does not help, it was built for another "
            "version of torch, or for a GPU build: install it again for this one."
        )
    elif re.match(_CUDA, library):
        if package not in (None, "torch", "torchvision", "torchaudio"):
            yield Fix(f"{package} needs {library}. Install its build for the CUDA version of your torch.")
        yield install_torch(situation, "Install torch again with the nvidia-* packages that hold its CUDA libraries.")
        if not situation.on("windows") and not library.endswith(".dll"):
            yield Fix(
                "If those packages are installed, one may have lost its files when another was removed. Restore them.",
                situation.shell("pip install --force-reinstall --no-deps $(pip list --format=freeze | grep ^nvidia-)"),
            )
    elif library == "zlibwapi.dll":
        yield Fix("cuDNN 8 for Windows needs zlibwapi.dll. Put its 64-bit build on PATH, or use cuDNN 8.9.4 or later.")
    elif situation.on("windows") or situation.says("DLL load", "WinError"):
        if package not in (None, "torch") and situation.find(r"importing (?:_C|_ext|flash_attn\w*|_fused|_qattn\w*):"):
            yield Fix(f"Install the build of {package} that is made for your versions of torch and CUDA.")
        yield Fix(
            "Install Microsoft's current Visual C++ runtime.",
            situation.shell("winget install Microsoft.VCRedist.2015+.x64"),
        )
        if situation.says("WinError 1114"):
            yield Fix("Import torch first. PyQt and some other packages load an older copy of that runtime.")
        elif situation.says("fbgemm.dll"):
            yield install_torch(situation, "torch 2.4.0 for Windows lacks a library. Install a later one.")
    elif "libomp" in library and situation.on("macos"):
        yield Fix("Install LLVM's OpenMP runtime.", situation.shell("brew install libomp"))
    elif debian and not situation.on("macos"):
        text = f"Install the system package for {library}. On Debian and Ubuntu:"
        yield Fix(text, situation.shell(f"sudo apt-get install {debian}"))
        if package == "cv2":
            swap = "pip uninstall -y opencv-python; pip install --force-reinstall opencv-python-headless"
            yield Fix("Without root, use the OpenCV that needs no display.", situation.shell(swap))
    elif package:
        yield Fix(f"Install {package} again, from the same source as the packages that it depends on.")
    if not situation.on("windows", "macos") and not situation.says("DLL", ".dll"):
        yield Fix(
            "If the library is installed, add its folder to LD_LIBRARY_PATH. On a cluster, load its module.",
            situation.shell("find / -name {name} 2>/dev/null", name=f"{library}*" if library else None),
        )
    else:
        yield Fix("Or install the packages into a new environment.")


CAUSE = Cause(
    id="missing-library",
    summary="A shared library that the job needs is not installed, or the loader cannot find it.",
    explanation="""Python found the package, but the system's loader did not find a native library that the package is
    linked to: one of CUDA's, FFmpeg, Microsoft's C++ runtime, or a system library that a slim image leaves out.""",
    signs=(
        certain(
            "cannot open shared object file",
            *_TRANSLATED,
            "Library not loaded:",
            "Error loading shared library",
            "not found in the system path",
            "Could not locate *.dll. Please make sure it is in your library path",
            "Library *.so* is not found or cannot be loaded",
            "Library *.dll is not found or cannot be loaded",
            winerror(126),
            unless=(
                *OPTIONAL,
                "undefined symbol",
                "Permission denied",
                "Too many open",
                "NET/Plugin",
                "ibverbs.so[",
                "NCCL WARN",
                _LOOKING_FOR_FFMPEG,
            ),
        ),
        likely(
            "DLL load failed",
            "(or one of its dependencies)",
            "Error loading *.dll or one of its dependencies",
            "Could not load library libcu",
            "Could not load library cu",
            "Unable to load any of {libcudnn",
            "Invalid handle. Cannot load symbol cu",
            "CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED",
            "nvrtc: error: failed to open *nvrtc-builtins",
            "PTX JIT compiler library not found",
            "libcuda.so cannot found",
            "NVML Shared Library Not Found",
            "Could not load libtorchcodec",
            "Could not load this library:",
            "Intel MKL FATAL ERROR: Cannot load",
            "Intel oneMKL FATAL ERROR: Cannot load",
            "CUDA Setup failed despite",
            "sndfile library not found",
            "OSError: cannot load library",
            "dlopen(*image not found",
            "dlopen(*(no such file)",
            "The code execution cannot proceed because *.dll was not found",
            "Microsoft Visual C++ Redistributable is not installed",
            "exit code -1073741515",
            "exit code 3221225781",
            unless=(*OPTIONAL, winerror(1455), _LOOKING_FOR_FFMPEG, "Access is denied"),
            or_else=("binary-mismatch",),
        ),
        likely(
            "shared library not found",
            "Unable to find * shared library",
            "Could not find/load shared object",
            "Failed to dlopen",
            "Failed to initialize FFmpeg extension",
            "Configured CUDA binary not found",
            *(f"{failed} lib*.so" for failed in ("Unable to find", "Could not find", "Cannot find", "Failed to load")),
            during=(RAISED,),
            unless=(*OPTIONAL, "undefined symbol"),
        ),
    ),
    fixes=_fixes,
    details=_details,
    traits=Trait.SETUP,
    later_errors=r"^ImportError|cuDNN|unable to find an engine|NoneType' object has no attribute 'c[a-z]+_",
)
