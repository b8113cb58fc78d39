from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.checkpoint import check_file, first_byte
from torchward.causes.signs import LOADING, NO_FRAMES, RAISED, certain, file_named, likely

# A safetensors file starts with its header's length, a multiple of 8. HDF5 fails the same way; gzip on 0x1f.
_OTHER_FORMATS = first_byte(*range(8, 256, 8), 0x1F)


def _fixes(situation: Situation) -> Iterator[Fix]:
    path = situation.path_in_python
    if "constants.pkl" in situation.message or "persistent" in situation.message:
        yield Fix("`torch.save` wrote this file, so read it with `torch.load`.", f"state = torch.load({path})")
    elif "data.pkl" in situation.message or "TorchScript" in situation.message:
        yield Fix("If it is a TorchScript archive, read it as one.", f"model = torch.jit.load({path})")
    elif "magic number" in situation.message:
        yield Fix("`pickle.dump` wrote this file. Read it with `pickle.load`, but only if you trust it.")
    elif "IsADirectory" in situation.message:
        yield Fix("It is a folder: a sharded checkpoint, which its own library loads, or an archive that was unzipped.")
    elif "ascii" in situation.message:
        yield Fix("Python 2 wrote this file.", f'state = torch.load({path}, encoding="latin1")')
    elif situation.path and situation.path.endswith((".safetensors", ".sft")):
        yield Fix("It is a safetensors file, so read it as one.", f"state = safetensors.torch.load_file({path})")
    yield check_file(situation)


CAUSE = Cause(
    id="wrong-loader",
    summary="The file was given to a loader for another format.",
    explanation="""`torch.load`, `torch.jit.load`, `pickle.load` and safetensors each read their own format, whatever
    the file's extension. The file may well be intact.""",
    signs=(
        certain(
            "failed locating file constants.pkl",
            "file not found: */constants.pkl",
            "failed locating file bytecode.pkl",
            "A load persistent id instruction was encountered",
            "with TorchScript archives passed to",
            "Legacy model format is not supported on mobile",
        ),
        likely(
            "file not found: */data.pkl",
            "file in archive is not in a subdirectory",
            "Invalid magic number; corrupt file",
            "failed locating file archive_format",
            "Expected input to be a checkpoint returned by torch.save",
            "mmap can only be used with files saved with",
            "Expected state_dict to be dict-like, got <class 'torch.jit",
            "persistent IDs in protocol 0 must be ASCII strings",
            or_else=("checkpoint-corrupt",),
        ),
        likely(
            *_OTHER_FORMATS,
            "STACK_GLOBAL requires str",
            during=(LOADING, NO_FRAMES),
            or_else=("checkpoint-corrupt", "not-a-checkpoint"),
        ),
        likely("UnicodeDecodeError: 'ascii' codec", during=(LOADING,)),
        likely("IsADirectoryError", given=file_named("*.ckpt", "*.pt", "*.pth"), during=(LOADING,)),
        likely(
            "HeaderTooLarge",
            "header too large",
            given=file_named("*.pt", "*.pth", "*.ckpt", "*.bin"),
            or_else=("git-lfs-pointer", "not-a-checkpoint"),
        ),
        likely(
            "UnpicklingError",
            "IndexError",
            "KeyError",
            "UnicodeDecodeError",
            given=file_named("*.safetensors", "*.onnx", "*.npy", "*.h5", "*.gguf"),
            during=(LOADING,),
            unless=first_byte(*b"v<"),
            or_else=("checkpoint-corrupt",),
        ),
        likely("'torch.load' received a zip file that looks like a TorchScript archive", given=(RAISED,)),
    ),
    fixes=_fixes,
    confirm=check_file,
    follows=("checkpoint-truncated",),
    traits=Trait.WRONG_FORMAT,
    inspect="file",
)
