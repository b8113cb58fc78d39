"""Identify a file from its first bytes."""

import json
import re
from typing import Literal

from torchward.formats.zip.directory import LOCAL_HEADER, LOCAL_SIGNATURE

HEAD_BYTES = 1024
LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
NPY_MAGIC = b"\x93NUMPY"

Content = Literal[
    "torch-zip", "zip", "torch-legacy", "safetensors", "pickle", "npy", "compressed",
    "stub", "zeros", "lfs-pointer", "web-page", "message", "other",
]  # fmt: skip
"""A `stub` is empty, or too short to hold more than a magic number. A `message` is an error text from a server."""

_MAGIC = LEGACY_MAGIC_NUMBER.to_bytes(10, "little")
_LEGACY_START = b"\x80\x02\x8a\x0a" + _MAGIC + b".\x80\x02M\xe9\x03."
_MAX_WRONG_BYTES = 2
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ",
    "lzma": rb"\x5d\x00\x00",
}
_WEB_PAGE = r"(?i)\s*<(!doctype|!--|html|head|body|meta|title|script|h1|\?xml|error)"
_MESSAGE = (
    r"(?i)\s*[{\[]\s*\""
    r"|.*\b(not found|denied|unauthori[sz]ed|forbidden|invalid|error|restricted|expired|redirecting|limit)\b"
)
_OTHER_FORMATS = {
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\x04\x22\x4d\x18": "compressed with lz4",
    rb"\x89HDF": "an HDF5 file",
    rb"GGUF": "a GGUF file",
    rb".{257}ustar": "a tar archive",
}


def identify(head: bytes) -> Content:
    if head.startswith(LOCAL_SIGNATURE):
        return "torch-zip" if _is_torch_header(head) else "zip"
    if any(start.startswith(head) for start in (LOCAL_SIGNATURE, _LEGACY_START, NPY_MAGIC)):
        return "stub"
    right_bytes = sum(byte == wanted for byte, wanted in zip(head, _LEGACY_START, strict=False))
    has_magic = _MAGIC in head[:32] or head.startswith(b"L%d" % LEGACY_MAGIC_NUMBER)  # Protocol 1 writes it as text.
    if has_magic or right_bytes >= len(_LEGACY_START) - _MAX_WRONG_BYTES:
        return "torch-legacy"
    if re.match(rb'\{\s*("|\}|$)', head[8:]) and not any(head[4:8]):
        return "safetensors"
    if re.match(rb"\x80[\x02-\x05]", head):
        return "pickle"
    if head.startswith(NPY_MAGIC):
        return "npy"
    if compression_of(head):
        return "compressed"
    if not any(head):
        return "zeros"
    text = as_text(head)
    if re.match(r"\s*version https://(git-lfs|hawser)\.", text):
        return "lfs-pointer"
    if re.match(_WEB_PAGE, text):
        return "web-page"
    is_text = "\ufffd" not in text[:-1] and "".join(text.split()).isprintable()
    return "message" if is_text and re.match(_MESSAGE, text) and not text.startswith(("import ", "/", "#")) else "other"


def as_text(head: bytes) -> str:
    return head.decode(json.detect_encoding(head), errors="replace")


def compression_of(head: bytes) -> str | None:
    """Return the name of the file's compression, if the standard library can undo it."""
    return next((name for name, start in _COMPRESSIONS.items() if re.match(start, head)), None)


def describe_other(head: bytes) -> str:
    known = (what for start, what in _OTHER_FORMATS.items() if re.match(start, head, re.DOTALL))
    return next(known, "in no format that torchward knows")


def _is_torch_header(head: bytes) -> bool:
    """Whether the zip's first header has torch's padding (an extra field named FB), or starts an old export.

    Only the first header counts, because another program's zip may hold a file from `torch.save`.
    """
    name_length, extra_length = (int.from_bytes(head[at : at + 2], "little") for at in (26, 28))
    name_end = LOCAL_HEADER.size + name_length
    is_export = re.fullmatch(rb"serialized_\w+\.(json|pt)", head[LOCAL_HEADER.size : name_end])
    return bool(is_export or re.search(rb"(?s)FB..(Z|$)", head[name_end : name_end + extra_length]))
