from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.environment import OPTIONAL, install_torch
from torchward.causes.signs import Priority, certain, errno, in_frames, likely, signal, winerror

_COMPILING = in_frames(
    "while compiling a kernel or an extension",
    r"cpp_extension\.py|cpp_builder\.py|op_builder/|triton/\S*(build|make_launcher)\.py|codecache\.py:\S*compile(r|_file)",
)
_RUNNING = in_frames("while running a program", r"subprocess\.py", innermost=True)
_OUT_OF_RESOURCES = (signal("KILL"), errno(12), errno(28), errno(122))
_TOOLKIT = (
    r"CUDA_HOME|CMAKE_CUDA|-lcu(?:rand|blas|dart)|"
    r"nvcc(?:'|:? (?:was )?not found|: No such)|find nvcc|(?:cu\w+\.h|thrust/\S+|nv/target)'?: No such"
)


def _cuda_versions(situation: Situation) -> tuple[str | None, str | None]:
    """Return the CUDA versions of the toolkit and of torch."""
    toolkit = situation.find(r"(?:detected|Installed) CUDA version \(?(\d{1,2}\.\d)")
    return toolkit, situation.find(r"(?:compile\s+PyTorch \(|compiled with (?:Cuda )?)(\d{1,2}\.\d)")


def _details(situation: Situation) -> Iterator[str]:
    toolkit, torch = _cuda_versions(situation)
    if toolkit and torch:
        yield f"nvcc is from CUDA {toolkit}, and torch was built with CUDA {torch}."


def _fixes(situation: Situation) -> Iterator[Fix]:
    toolkit, torch = _cuda_versions(situation)
    if toolkit and torch:
        if backend := {"11": "11.8", "12": "12.6", "13": "13.0"}.get(toolkit.partition(".")[0]):
            yield install_torch(situation, "Install torch for the toolkit's major version of CUDA.", backend=backend)
        yield Fix(
            f"To keep this torch, install the CUDA {torch} toolkit, and point CUDA_HOME at it.",
            situation.shell(f"conda install -c nvidia/label/cuda-{torch}.0 cuda-toolkit"),
        )
    elif situation.find(r"Python\.h|pyconfig\.h|python3\d*\.lib|-lpython"):
        if situation.on("windows"):
            yield Fix(
                "An embedded Python lacks the folders include and libs. Copy them from a full one of its version."
            )
        else:
            version = situation.find(r"/python(3\.\d{1,2})\b") or "3"
            yield Fix("Install Python's headers.", situation.shell(f"sudo apt-get install python{version}-dev"))
    elif situation.find(r"(?i)ninja (?:is required|not being)|'ninja'$|ninja: (?:command )?not found"):
        yield Fix("Install ninja, and have its folder on the job's path.", situation.shell("pip install ninja"))
    elif situation.find(r"(?i)working triton|TritonMissing"):
        package = "triton-windows" if situation.on("windows") else "triton"
        yield Fix("Install the release of Triton that your torch requires.", situation.shell(f"pip install {package}"))
    elif situation.find(r"-lcuda\b"):
        text = "The linker needs libcuda.so under that name. The CUDA toolkit has one for linking:"
        yield from situation.set_variables(text, LIBRARY_PATH="/usr/local/cuda/lib64/stubs")
    elif newest := situation.find(r"gcc versions later than (\d{1,2})"):
        install = situation.shell(f"sudo apt-get install g++-{newest}; export CC=gcc-{newest} CXX=g++-{newest}")
        yield Fix(f"This nvcc needs GCC {newest} or older. On Debian and Ubuntu:", install)
    elif situation.find(r"omp\.h' file not found|unsupported option '-fopenmp|OpenMP support not found"):
        yield Fix("clang needs OpenMP. On Debian that is libomp-dev, and on a Mac:", "brew install libomp")
    elif situation.find(
        r"unsupported (?:GNU|Microsoft|clang)|(?:minimum|maximum) required|too old version|packs not|std=c\+\+"
    ):
        yield Fix("Point CC and CXX at a compiler of a version that the message allows. A cluster has it as a module.")
    elif situation.find(r"(?i)Unsupported gpu architecture"):
        yield Fix("Install a CUDA toolkit that knows that architecture, or leave it out of TORCH_CUDA_ARCH_LIST.")
    elif situation.find(_TOOLKIT):
        yield Fix(
            "Install the CUDA toolkit in the version of torch's build, and point CUDA_HOME at it. torch's wheels and "
            "runtime images have no nvcc. This prints the version:",
            situation.shell('python -c "import torch; print(torch.version.cuda)"'),
        )
    else:
        yield from _compiler(situation)
    if situation.says("nductor", "dynamo") or situation.raised_in("_inductor", "_dynamo"):
        yield from situation.set_variables("Or run without torch.compile.", TORCHDYNAMO_DISABLE="1")


def _compiler(situation: Situation) -> Iterator[Fix]:
    if situation.find(r"-shared|ninja|Error (?:building|compiling)|compile error") and not situation.says("tcc.exe"):
        yield Fix("Find the compiler's own message, the first line with `error:`. It names what is missing.")
    if situation.says("tcc.exe"):
        yield Fix("An embedded Python lacks the folders include and libs. Copy them from a full one of its version.")
    elif situation.on("windows") or situation.find(r"\bcl\b|Visual C"):
        yield Fix("Install Visual Studio's Build Tools for C++, and start the job from its x64 Native Tools prompt.")
    elif situation.on("macos") or situation.says("xcrun"):
        yield Fix("Install Apple's compilers.", situation.shell("xcode-select --install"))
    else:
        yield Fix(
            "Install a compiler and Python's headers where the job runs. On Debian and Ubuntu:",
            situation.shell("sudo apt-get install build-essential python3-dev"),
        )


CAUSE = Cause(
    id="build-toolchain",
    summary="The job compiles code, and the compiler or its headers are missing or unsuitable.",
    explanation="""`torch.compile`, Triton and C++ or CUDA extensions need a compiler, Python's headers and often the
    CUDA toolkit in torch's version, on the machine that runs the job. Runtime images leave those out.""",
    signs=(
        certain(
            "No working C++ compiler found",
            "Failed to find C compiler",
            "Python.h: No such file",
            "CUDA_HOME environment variable is not set",
            "Ninja is required to load C++ extensions",
            "mismatches the version that was used to compile",
            "does not match the version torch was compiled with",
            "does not match the version used to compile Pytorch binaries",
            "InvalidCxxCompiler",
            "Compiler: * is not found",
            "Cannot find a working triton installation",
            "unable to compile CUDA op",
            "due to ninja not being installed",
            "nvcc not found at",
            "nvcc was not found",
            "Could not find nvcc",
            "Cannot find ptxas",
            "include file Python.h not found",
            "Python.h file not found",
            "unsupported GNU version",
            "unsupported Microsoft Visual Studio version",
            "nvcc fatal :",
            "required version by CUDA",
            "build PyTorch with a too old version of GCC",
            "or later compatible compiler is required to use",
            "Microsoft Visual C++ # or greater is required",
            "Microsoft Visual C++ # is required",
            "Could not find a supported Microsoft Visual C++ installation",
            "cannot execute cc1",
            "error trying to exec cc1",
            "xcrun: error: invalid active developer path",
            "No CMAKE_*_COMPILER could be found",
            unless=OPTIONAL,
        ),
        likely(
            "fatal error: *: No such file or directory",
            "fatal error: *.h file not found",
            "Cannot open include file",
            "LINK : fatal error LNK",
            "cannot find -lcuda",
            "cannot find -lcurand",
            "cannot find -lcublas",
            "cannot find -lpython",
            "cannot find -lstdc++",
            "unrecognized command*line option -std=",
            "unsupported option -fopenmp",
            "Command [which, c++] returned non-zero",
            "Command [where, cl] returned non-zero",
            "error: command * failed: No such file or directory",
            "/nvcc: not found",
            "/nvcc: No such file",
            "nvcc: command not found",
            "c++: not found",
            "g++: not found",
            "CUDA_HOME is not set",
            "CUDA_HOME is None",
            "Cannot find CUDA_HOME",
            "Could not find CUDA installation",
            "cl.exe not found",
            "Could not find MSVC",
            "Could not locate a supported Microsoft Visual C++",
            "No such file or directory: */bin/nvcc",
            "_COMPILER not set, after EnableLanguage",
            "std_function.h:*parameter packs not expanded",
            "is only supported on CUDA # and above",
            "Unable to JIT load the * op",
            "OpenMP support not found",
            unless=(*OPTIONAL, "libaio.h", "cufile.h"),
        ),
        likely(
            *(f"No such file or directory: {program}" for program in ("gcc", "g++", "c++", "nvcc", "ninja", "clang")),
            "No such file or directory: */bin/ptxas",
            "No such file or directory: */ldconfig",
            "No such file or directory: *-linux-gnu-",
            given=("FileNotFoundError",),
            unless=OPTIONAL,
        ),
        # Python raises this for a program that is not on the path, if the path has a folder that it may not read.
        certain("Permission denied: nvcc", given=(errno(13),), unless=OPTIONAL),
        likely("FileNotFoundError", winerror(2), during=(_COMPILING,), given=(_RUNNING,), unless=OPTIONAL),
        # A build also fails when the machine runs out of memory or space.
        likely(
            "Error building extension",
            "Error compiling objects for extension",
            "CppCompileError",
            "CUDACompileError",
            "ptxas failed with error code",
            "ninja: build stopped",
            "Ninja build failed",
            "Command [ninja, * returned non-zero",
            "error: command *cc failed with exit",
            "error: command *++ failed with exit",
            "error: command *cl.exe failed with exit",
            unless=(*OPTIONAL, *_OUT_OF_RESOURCES),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            "CalledProcessError",
            "returned non-zero exit status",
            given=(_COMPILING, "main.c,", "cuda_utils.c", "hip_utils.c", "__triton_launcher.c", "-shared, -fPIC"),
            unless=(*OPTIONAL, *_OUT_OF_RESOURCES),
            priority=Priority.SIDE_EFFECT,
        ),
        likely("IndexError", during=(in_frames("while choosing architectures to build for", ":_get_cuda_arch_flags"),)),
    ),
    fixes=_fixes,
    details=_details,
    traits=Trait.SETUP,
    later_errors=r"^ImportError|(?i:compil|build|ninja)|ds_opt_adam",
)
