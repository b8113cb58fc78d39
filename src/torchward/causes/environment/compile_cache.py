from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.environment import DRIVER_SYMBOLS
from torchward.causes.signs import EXECUTING, RAISED, WARNED, certain, errno, in_frames, likely, winerror

_FOLDERS = (
    ".triton",
    "triton/cache",
    "triton_cache",
    "triton-cache",
    "torchinductor",
    "inductor_cache",
    "torch_compile_cache",
    "torch_extensions",
    ".cache/flashinfer",
    ".cache/miopen",
    ".config/miopen",
)
_WRAPPERS = ("inductor raised:", "InductorError:")
_UNREADABLE = ("JSONDecodeError", "UnpicklingError", "EOFError")
_USING_A_CACHE = in_frames(
    "while using a cache of compiled kernels",
    r"triton/(runtime/cache|compiler(/compiler)?)\.py|_inductor/\S*cache\.py|:cached_autotune|:load_cached_autotuning"
    r"|autograd_cache\.py|file_baton\.py|triton/matmul_ext\.py|compilation/(backends|compiler_interface)\.py:\S*(load|cache)",
    innermost=True,
)
_IMPORTING_A_BUILD = in_frames("while importing an extension that it built", ":_import_module_from_library")
_USUAL = "The usual ones are ~/.triton/cache, ~/.cache/torch_extensions, and torchinductor_* in the temporary folder."
_FOLDER = (
    r"((?:[A-Za-z]:\\|/)[^\s'\"]{0,300}?[/\\]"
    r"(?:\.triton[/\\]+cache|torchinductor_[\w.-]+|torch_extensions|torch_compile_cache))[/\\]"
)


def _fixes(situation: Situation) -> Iterator[Fix]:
    is_race = situation.says("Stale", ".tmp", "tmp.pid", "not empty", "File exists", "busy", "WinError", "lock")
    folder = situation.find(_FOLDER)
    remove = "Remove-Item -Recurse {cache}" if situation.on("windows") else "rm -r {cache}"
    delete = Fix(
        "When no job is using the cache, delete it. It is built again." + ("" if folder else f" {_USUAL}"),
        situation.shell(remove, cache=folder and folder.replace("\\\\", "\\")),
    )
    if situation.says("map segment"):
        yield Fix("If the cache's disk is mounted noexec, set TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR to another.")
    if not is_race:
        yield delete
    if situation.on("windows", "notebook"):
        yield Fix("Give each process its own TRITON_CACHE_DIR, TORCHINDUCTOR_CACHE_DIR and TORCH_EXTENSIONS_DIR.")
    else:
        yield Fix(
            "Keep the caches on each node's own disk. If ranks of one node race too, give each its own folders.",
            "export TRITON_CACHE_DIR=/tmp/$USER/triton TORCHINDUCTOR_CACHE_DIR=/tmp/$USER/inductor "
            "TORCH_EXTENSIONS_DIR=/tmp/$USER/extensions",
        )
    if is_race:
        yield delete


CAUSE = Cause(
    id="compile-cache",
    summary="A cache of compiled kernels is damaged or out of date, or processes raced to write it.",
    explanation="""Triton, Inductor and C++ extensions keep what they compile in a folder that all of a user's jobs
    share. On a network file system, or after a job was killed, one process finds another's unfinished files. After an
    upgrade, it finds files that were built for the old versions.""",
    signs=(
        certain(
            errno(116), errno(39), errno(37), errno(26), given=(*_FOLDERS, *_WRAPPERS, _USING_A_CACHE), unless=(WARNED,)
        ),
        certain(
            "file too short",
            "invalid ELF header",
            "undefined symbol:",
            "cannot read file data",
            "failed to map segment from shared object",
            "version GLIBC_*not found",
            given=_FOLDERS,
            unless=(WARNED, "Error building", *DRIVER_SYMBOLS),
        ),
        certain(
            *(f"{folder}*.so: cannot open shared object file" for folder in _FOLDERS[:8]),
            given=(RAISED,),
            unless=(WARNED, ": lib*: cannot open"),
        ),
        likely(
            "FileNotFoundError",
            "FileExistsError",
            *_UNREADABLE,
            "Directory not empty",
            "Device or resource busy",
            "source code string cannot contain null bytes",
            "could not get source code",
            "could not be acquired",
            "Failed to import */torchinductor",
            winerror(183),
            given=(*_FOLDERS, _USING_A_CACHE),
            during=(RAISED,),
            unless=(WARNED, EXECUTING, "/bin/"),
        ),
        likely(
            "module torch._inductor.runtime.compile_tasks.* has no attribute",
            "module torch._inductor.codecache.* has no attribute",
            *(f"{wrapper} {error}" for wrapper in _WRAPPERS for error in _UNREADABLE),
            "Bytes object is corrupted, checksum does not match",
            "KeyError: cubin",
            "leading to a corrupted compilation artifact",
            "MIOpen Error: *sqlite_db",
            "MIOpen Error: *database is locked",
            unless=(WARNED,),
        ),
        certain(winerror(126), "DLL load failed", given=("importing __triton_launcher", "importing cuda_utils")),
        likely("No module named", during=(_IMPORTING_A_BUILD,), unless=(WARNED,)),
    ),
    fixes=_fixes,
    restart_helps=True,
    traits=Trait.SETUP,
    follows=("build-toolchain", "disk-full", "disk-quota"),
    explains=("storage-io-error", "missing-library", "binary-mismatch"),
    later_errors="miopenStatus",
)
