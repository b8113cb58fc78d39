from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.environment import DRIVER_SYMBOLS, OPTIONAL, TORCH_PACKAGES, failed_package, install_torch
from torchward.causes.signs import certain, in_frames, likely, winerror

_IMPORTING = in_frames("while importing a package", r"-packages/\S+:<module>|:load_library", innermost=True)
# Extensions that pip can build from source, by the names of their modules. Another name may be a stranger's package.
_PIP_NAMES = {
    **dict.fromkeys(("flash_attn", "flash_attn_cuda", "flash_attn_2_cuda"), "flash-attn"),
    **{name: name.replace("_", "-") for name in ("torch_sparse", "torch_scatter", "torch_cluster", "xformers", "mmcv")},
}


def _torch_cuda(situation: Situation) -> str | None:
    return situation.find(r"PyTorch has CUDA [Vv]ersion[= ](\d\d\.\d)")


def _details(situation: Situation) -> Iterator[str]:
    other = situation.find(r"(?:torchvision|TorchAudio) has CUDA [Vv]ersion[= ](\d\d\.\d)")
    if other and (cuda := _torch_cuda(situation)):
        yield f"torch was built for CUDA {cuda}, and the other package for CUDA {other}."
    elif situation.find(r"ymbol(?: not found)?: _?_ZN?K?(?:2at|3c10|5torch|6caffe2)"):
        yield f"{failed_package(situation) or 'An extension'} was built for another version of torch than this one."


def _fixes(situation: Situation) -> Iterator[Fix]:
    package = failed_package(situation)
    if situation.find(r"(?i)numpy|_ARRAY_API"):
        yield from _numpy(situation)
    elif situation.find(r"GLIBCXX|CXXABI"):
        yield Fix(
            "Get a newer C++ runtime. In a conda environment, install it and load it before the system's:",
            situation.shell('conda install -c conda-forge libstdcxx-ng; export LD_LIBRARY_PATH="$CONDA_PREFIX/lib"'),
        )
    elif version := situation.find(r"GLIBC_(2\.\d{1,3})"):
        yield Fix(
            f"The wheel needs glibc {version}, which this system lacks. Install an older release of "
            f"{package or 'the package'}, build it here, or use a newer base image."
        )
    elif situation.says("name '_C'", "PyTorch C extensions"):
        yield Fix(
            "Start the job outside the package's source folder, which hides the built package, or build it again."
        )
    elif wanted := situation.find(r"Requires Flash-Attention version (>=[\d.]{1,12},<=[\d.]{1,12})"):
        command = situation.shell(f'pip install --no-build-isolation "flash-attn{wanted}"')
        yield Fix("Install a flash-attn that this xformers accepts.", command)
    elif situation.says("triton_key", "AttrsDescriptor"):
        yield install_torch(situation, "Each torch works with one release of Triton. Install torch again to get it.")
    elif situation.says("iJIT_"):
        yield Fix("This torch needs an MKL older than 2024.1.", situation.shell('conda install "mkl<2024.1"'))
    elif situation.says("executable stack"):
        yield Fix(f"Since 2.41, glibc refuses this library. Upgrade {package or 'the package that it belongs to'}.")
    elif situation.says("architecture", "ELF class", "Win32"):
        yield Fix("Python and the package are for different processors. Make a new environment with a native Python.")
    elif situation.find(r"(?i)cudnn|nvJitLink|cublas|nccl|cusparse"):
        yield Fix(
            "Another CUDA's libraries are loaded in place of the ones that came with torch. Take them off the path.",
            None if situation.on("windows", "notebook") else "unset LD_LIBRARY_PATH",
        )
        yield install_torch(situation, "If another package replaced torch's nvidia-* packages, install them again.")
    elif situation.find(r"ompiled with (?:GPU|CUDA) support|implementation for device cuda"):
        yield Fix(
            f"{package or 'The extension'} was built without CUDA. Install its wheel for your torch and CUDA, or "
            "build it again where nvcc is installed, with FORCE_CUDA=1 set."
        )
    elif situation.find(r"_OpNamespace' '_(?:moe_)?C'"):
        yield Fix("vLLM's kernels did not load. Install vLLM into a new environment, and let it choose its own torch.")
    elif package in TORCH_PACKAGES or situation.find(r"(?i)torchvision|torchaudio") or not package:
        text = "Install torch, torchvision and torchaudio together, and then any extension of torch again."
        yield install_torch(situation, text, backend=_torch_cuda(situation) or "auto")
    else:
        name = _PIP_NAMES.get(package)
        build = "pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation --no-binary {name} {name}"
        yield Fix(
            f"Install the wheel of {name or package} that is made for your torch and CUDA, or build it for them.",
            situation.shell(build, name=name),
        )
    yield Fix("See which installed packages do not fit this torch.", situation.shell("torchward doctor"))


def _numpy(situation: Situation) -> Iterator[Fix]:
    if newest := situation.find(r"needs NumPy (\d\.\d{1,2}) or less"):
        yield Fix(f"Upgrade numba, or install numpy {newest}.", situation.shell("pip install -U numba"))
        return
    if situation.find(r"compiled against API version|C-API version"):
        yield Fix("The package was built for a newer numpy. Upgrade it.", situation.shell("pip install -U numpy"))
        return
    yield Fix("Install numpy 1, which the package was built for.", situation.shell('pip install "numpy<2"'))
    yield Fix(
        "Or upgrade the package that failed. torch works with numpy 2 from version 2.3, and on Windows from 2.4.1."
    )


CAUSE = Cause(
    id="binary-mismatch",
    summary="Two installed packages were built for different versions of each other.",
    explanation="""A compiled package works only with the versions of torch, CUDA, cuDNN, numpy and the C and C++
    runtimes that it was built against. Installing or upgrading one of them alone breaks the others.""",
    signs=(
        certain(
            "undefined symbol:",
            "operator torchvision::* does not exist",
            "were compiled with different CUDA",
            "cuDNN version incompatibility",
            "version GLIBC*not found",
            "version CXXABI*not found",
            "Couldn't load custom C++ ops",
            "size changed, may indicate binary incompatibility",
            "Symbol not found:",
            "not found (required by",
            "not defined in file * with link time reference",
            "No such operator torchvision::",
            "No such operator torchaudio::",
            "numpy.core.multiarray failed to import",
            "numpy._core.multiarray failed to import",
            "numpy.core.umath failed to import",
            "module compiled against API version",
            "module compiled against ABI version",
            "A module that was compiled using NumPy 1.x cannot be run",
            "_ARRAY_API not found",
            "_VERSION_MISMATCH",
            "cuDNN version mismatch",
            "DeepSpeed ops were compiled and installed with a different version",
            "but is an incompatible architecture",
            "mach-o, but wrong architecture",
            "wrong ELF class",
            "cannot enable executable stack as shared object requires",
            "The procedure entry point * could not be located",
            "Python version mismatch: module was compiled for",
            "was compiled against PyTorch",
            winerror(127),
            unless=(
                *OPTIONAL,
                "RM_VERSION",
                "symbol: cadam32bit_g",  # bitsandbytes prints this on any machine without a GPU.
                "/ld: ",
                "ld.lld",
                *DRIVER_SYMBOLS,
            ),
        ),
        likely(
            "Numpy is not available",
            "partially initialized module torchvision has no attribute extension",
            "partially initialized module torchaudio has no attribute lib",
            "Could not run torchvision::* with arguments from the CUDA backend",
            "Could not run xformers::",
            "No such operator xformers::",
            "No such operator torch_s",
            "_OpNamespace _C object has no attribute",
            "_OpNamespace _moe_C object has no attribute",
            "_OpNamespace torchvision object has no attribute",
            "_OpNamespace torchaudio object has no attribute",
            "xFormers wasn't build with CUDA support",
            "Not compiled with GPU support",
            "Not compiled with CUDA support",
            "is not compiled with GPU support",
            "implementation for device cuda:# not found",
            "MMCV==* is used but incompatible",
            "expected np.ndarray (got numpy.ndarray)",
            "Could not infer dtype of numpy.float32",
            "Could not infer dtype of numpy.int64",
            "Importing the numpy C-extensions failed",
            "dynamic module does not define module export function",
            "Module use of python*.dll conflicts with this version",
            "invalid ELF header",
            "exit code -1073741511",
            "exit code 3221225785",
            "cannot import name _C from",
            "Numba needs NumPy",
            "cannot import name triton_key from",
            "cannot import name AttrsDescriptor from",
            "generic_type: type * is already registered",
            "Requires Flash-Attention version",
            "needs to work with PyTorch",
            "Failed to load PyTorch C extensions",
            unless=(*OPTIONAL, "CTranslate2"),
        ),
        likely(
            winerror(182),
            winerror(193),
            "is not a valid Win32 application",
            given=(".dll", "DLL", _IMPORTING),
            unless=OPTIONAL,
        ),
    ),
    fixes=_fixes,
    details=_details,
    traits=Trait.SETUP,
    later_errors=r"^ImportError|(?i:numpy|cudnn)|unable to find an engine|Unable to create tensor",
)
