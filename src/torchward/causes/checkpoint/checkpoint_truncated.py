from collections.abc import Iterator

from torchward.causes.cause import Cause
from torchward.causes.checkpoint import FAILED_WRITES, check_file, download_again, resume_from_older, salvage
from torchward.causes.signs import LOADING, NO_FRAMES, RESTORING, SAMPLING, SPAWNING, Standing, certain, errno, likely
from torchward.causes.situation import Situation
from torchward.findings import Fix


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield resume_from_older(situation)
    yield download_again(situation)
    yield salvage(situation)


CAUSE = Cause(
    id="checkpoint-truncated",
    summary="The checkpoint is cut short or empty.",
    explanation="""The file ends before its data does. A save was killed or ran out of room, a download or copy stopped
    early, or one rank read the file while another was still writing it. A zip keeps its index at the end, so even a
    small cut makes all of it unreadable to `torch.load`.""",
    signs=(
        certain(
            "unexpected EOF, expected # more bytes",
            "unexpected EOF. The file might be corrupted",
            "MetadataIncompleteBuffer",
            "incomplete metadata, file not fully covered",
            "HeaderTooSmall",
            "deserializing header: header too small",
            "The safetensors file is incomplete",
            "data is not within the file bounds",
        ),
        likely(
            "failed finding central directory",
            "failed reading zip archive: not a ZIP archive",
            "InvalidHeaderLength",
            "deserializing header: invalid header length",
            "checksum does not not match",
            "SHA256 checksum does not match",
            "invalid hash value (expected",
            "Consistency check failed: file should be of size",
            "ContentTooShortError",
            "Unable to * open file (truncated file",
            "read(): fd # failed with Success",
            "retrieval incomplete: got only",
            "tensor * exceeds the file size",
            "unexpectedly reached end of file",
            or_else=("checkpoint-corrupt",),
        ),
        likely(
            "pickle data was truncated",
            "EOFError: Ran out of input",
            during=(LOADING, NO_FRAMES),
            unless=(SAMPLING,),
        ),
        likely(
            "pickle data was truncated",
            "EOFError: Ran out of input",
            "File is not a zip file",
            "Compressed file ended before",
            "unexpected end of data",
            during=(RESTORING,),
            unless=(SAMPLING, SPAWNING),
            or_else=("checkpoint-corrupt",),
        ),
        likely(
            "BadZipFile: File is not a zip file",
            during=(NO_FRAMES,),
            or_else=("checkpoint-corrupt", "corrupt-sample"),
        ),
        likely(
            "EOFError",
            "Ran out of input",
            errno(22),
            "unpack requires a buffer of",
            "unpack requires a string argument",
            "unpack_from requires a buffer",
            "Compressed file ended before",
            "unexpected end of data",
            "ReadError: empty file",
            "File is not a zip file",
            "negative seek value",
            "read(): fd # failed with No such file",
            "cannot mmap an empty file",
            "file is smaller than the required mapping size",
            "JSONDecodeError: Expecting value: line 1 column 1",
            "JSONDecodeError: Unterminated string",
            during=(LOADING,),
            unless=("Invalid argument:", SAMPLING),
            or_else=("checkpoint-corrupt",),
        ),
        likely(
            "Compressed file ended before",
            during=(NO_FRAMES,),
            or_else=("corrupt-sample",),
            standing=Standing.AFTERMATH,
        ),
    ),
    fixes=_fixes,
    tell_apart=check_file,
    follows=FAILED_WRITES,
    restart_helps=False,
)
