from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.checkpoint import SAID_TO_BE_DAMAGED
from torchward.causes.signs import RAISED, SAMPLING, Priority, certain, in_frames, likely, possible, winerror

_READING_ARRAY = in_frames(
    "while numpy reads an array from a file", r"numpy/\S*:read_array|numpy/\S*memmap\.py", innermost=True
)


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.path:
        yield Fix(f"Fetch {situation.path} again, or remove it from the dataset.")
    yield Fix(
        "Find every bad sample in one pass.",
        "for i in range(len(dataset)):\n    try: dataset[i]\n    except Exception as error: print(i, error)",
    )


CAUSE = Cause(
    id="corrupt-sample",
    summary="A file in the dataset is damaged, or is not in the format that its name suggests.",
    explanation="""An image, recording or shard could not be decoded. With shuffling, the job fails at a different step
    each time, but always on the same file. The usual sources are unfinished downloads and the `._` files that macOS
    creates.""",
    signs=(
        certain(
            "image file is truncated",
            "cannot identify image file",
            "broken data stream when reading image file",
            "unrecognized data stream contents when reading image file",
            "SyntaxError: broken PNG file",
            "OSError: Truncated File Read",
            "Decompressed Data Too Large",
        ),
        likely(
            "UnidentifiedImageError",
            "Unsupported image file. Only jpeg",
            "RuntimeError: Image is incomplete or truncated",
            "Error opening * Format not recognised",
            "File contains data in an unknown format",
            "flac decoder lost sync",
            "Error in WAV file",
            "RIFF header not found",
            "the input image is corrupted",
            "file does not start with RIFF id",
            "Invalid data found when processing input",
            "moov atom not found",
            "DECORDError",
            "Parquet magic bytes not found",
            "Couldn't deserialize thrift",
            "could the file be damaged?",
            "Soundfile is either not in the correct format or is malformed",
            "DataLossError",
            "corrupted record at",
            "Tried reading schema message, was null or length 0",
            "Expected to be able to read # bytes for message body",
            unless=("No such file", "Out of bound indices", "CUDA not enabled"),
        ),
        likely(
            "EOFError",
            "pickle data was truncated",
            "invalid load key",
            "BadZipFile",
            "BadGzipFile",
            "CRC check failed",
            "while decompressing data",
            "tarfile.ReadError",
            "unexpected end of data",
            "Failed to interpret file",
            "No data left in file",
            "Failed to read all data for array",
            "Premature end of JPEG file",
            "Corrupt JPEG data",
            "Not a JPEG file",
            "OSError: decoder error",
            "Failed to decode",
            "Could not find a format to read the specified file",
            "file signature not found",
            "inflate() failed",
            "PytorchStreamReader failed",
            "unexpected EOF",
            "Error while deserializing header",
            "Unsupported operand",
            "SyntaxError: not a",
            "Unspecified internal error",
            "MatReadError",
            "Failed to load audio",
            "InvalidDicomError",
            "wrong B-tree signature",
            "bad object header version number",
            "filter returned failure during read",
            "Unable to * open file (truncated file",
            during=(SAMPLING,),
            unless=("No such file", "Unsupported operand type", "ffmpeg not found", "ffmpeg is not", winerror(2)),
        ),
        likely(
            "cannot reshape array of size",
            "mmap length is greater than file size",
            given=(_READING_ARRAY,),
            during=(SAMPLING,),
        ),
        likely("libpng error", priority=Priority.SIDE_EFFECT),
        likely("Premature end of JPEG file", "Corrupt JPEG data", "corrupt image/label", priority=Priority.LAST_RESORT),
        possible("!_src.empty() in function", "!ssize.empty() in function", during=(SAMPLING,)),
        likely("tarfile.ReadError", given=("webdataset", ".tar>")),
        likely(
            *SAID_TO_BE_DAMAGED,
            given=(RAISED,),
            during=(SAMPLING,),
            unless=("not found", "No such file"),
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    traits=Trait.DAMAGED_FILE | Trait.SINGLE_FILE,
)
