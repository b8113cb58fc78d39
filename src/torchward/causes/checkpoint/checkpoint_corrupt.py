from torchward.causes.cause import Cause
from torchward.causes.checkpoint import FAILED_WRITES, SAID_TO_BE_DAMAGED, check_file, first_byte, replace_or_salvage
from torchward.causes.signs import (
    LOADING,
    NO_FRAMES,
    RAISED,
    RESTORING,
    UNPICKLING,
    Standing,
    certain,
    file_named,
    likely,
)

# Where a healthy pickle starts, alone and in torch's archive.
_OPENED_AS_TEXT = ("decode byte 0x80 in position 0", "decode byte 0x80 in position 64")
_OTHER_FILES = ("checkpoint-truncated", "not-a-checkpoint", "wrong-loader")
# torch takes a file of zeros for its tar format, which no job has written since 2017.
_OWN_CHECKPOINT = file_named("*last*", "*latest*", "*best*", "*epoch*", "*step*", "*ckpt*", "*checkpoint*.pt")

CAUSE = Cause(
    id="checkpoint-corrupt",
    summary="The checkpoint is damaged inside.",
    explanation="""Some of the file's bytes are not the ones that were saved. Two ranks wrote to one path at once, the
    machine lost power before the data reached the disk, a transfer mangled it, or the disk is failing. `torch.load`
    never checks its checksums, so damage inside a tensor loads without a word.""",
    signs=(
        certain(
            "PytorchStreamReader failed * invalid header or archive is corrupted",
            "PytorchStreamReader failed * CRC-32 check failed",
            "PytorchStreamReader failed * decompression failed",
            "storage has wrong size",
            "storage has wrong byte size",
            "PytorchStreamReader failed * validation failed",
        ),
        likely(
            "PytorchStreamReader failed reading file",
            "failed reading zip archive: unsupported multidisk archive",
            "failed reading zip archive: file read failed",
            "record size (# bytes) mismatch",
            "InvalidHeaderDeserialization",
            "invalid JSON in header",
            "invalid UTF-8 in header",
            "deserializing header: InvalidHeader",
            "deserializing header: InvalidOffset",
            "deserializing header: invalid offset",
            "TensorInvalidInfo",
            "Bad CRC-32 for file */data/#",
            "Bad CRC-32 for file */data.pkl",
            "invalid shape, data type, or offset for tensor",
            "storage key * not found in deserialized_objects",
            "Unknown saved id type",
            "Only persistent_load of storage is allowed",
            "The safetensors file is corrupt or invalid",
            *first_byte(0),
            "filename 'storages' not found",
            or_else=("checkpoint-truncated", "not-a-checkpoint"),
        ),
        likely(
            "failed locating file data.pkl",
            or_else=("checkpoint-incomplete", "wrong-loader"),
        ),
        likely(
            "invalid load key",
            "Unsupported operand #",
            "unpickling stack underflow",
            "could not find MARK",
            during=(RESTORING, NO_FRAMES),
            or_else=_OTHER_FILES,
            standing=Standing.AFTERMATH,
        ),
        likely(
            "Bad CRC-32",
            "Bad magic number for",
            "Error -3 while decompressing",
            "UnicodeDecodeError: 'utf-8' codec",
            "UnpicklingError: * memo",
            "unregistered extension code",
            "Trying to resize storage that is not resizable",
            "Protobuf parsing failed",
            "ValueError: could not convert string to",
            "OverflowError: BINBYTES",
            during=(LOADING,),
            unless=_OPENED_AS_TEXT,
            or_else=_OTHER_FILES,
            standing=Standing.AFTERMATH,
        ),
        likely(
            "Unable to load weights from * checkpoint file",
            "The file may be malicious, so the program is not going to read it",
            "file is most likely corrupted",
            "is not a loadable checkpoint",
            "PytorchStreamReader failed",
            "Error while deserializing header",
            "torchward.DamagedCheckpoint",
            or_else=("checkpoint-truncated", "git-lfs-pointer"),
            standing=Standing.LAST_RESORT,
        ),
        likely("with files saved in * legacy .tar format", given=_OWN_CHECKPOINT, or_else=("weights-only-blocked",)),
        likely(
            "IndexError",
            "KeyError",
            "struct.error",
            "UnpicklingError",
            "OverflowError",
            during=(UNPICKLING,),
            unless=("Weights only",),
            or_else=_OTHER_FILES,
            standing=Standing.LAST_RESORT,
        ),
        likely(
            *SAID_TO_BE_DAMAGED,
            given=(RAISED,),
            during=(RESTORING,),
            unless=("not found", "No such file"),
            or_else=_OTHER_FILES,
            standing=Standing.LAST_RESORT,
        ),
    ),
    fixes=replace_or_salvage,
    tell_apart=check_file,
    follows=FAILED_WRITES,
    restart_helps=False,
)
