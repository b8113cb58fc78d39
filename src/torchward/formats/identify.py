"""What a file is, from its first bytes."""

import codecs
import re
from typing import Literal

from torchward.formats.zip.directory import LOCAL_SIGNATURE

HEAD_BYTES = 1024
LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C

Content = Literal[
    "torch-zip", "zip", "torch-legacy", "safetensors", "stub", "zeros", "lfs-pointer", "web-page", "message", "other"
]
"""A `stub` is empty, or too short to be more than the start of a checkpoint. A `message` is a server's refusal."""

_MAGIC = LEGACY_MAGIC_NUMBER.to_bytes(10, "little")
_LEGACY_START = b"\x80\x02\x8a\x0a" + _MAGIC + b".\x80\x02M\xe9\x03."
_MOST_WRONG_BYTES = 2
# torch pads each header with an extra field named FB.
_TORCH_ZIP = re.compile(rb"PK\x03\x04.{26}(.{1,600}?FB..(Z|\x80)|[^/]*/data\.pkl|serialized_\w+\.(json|pt))", re.DOTALL)
_WEB_PAGE = r"(?i)\s*<(!doctype|!--|html|head|body|meta|title|script|h1|\?xml|error)"
_MESSAGE = (
    r"(?i)\s*[{\[]\s*\""
    r"|.*\b(not found|denied|unauthori[sz]ed|forbidden|invalid|error|restricted|expired|redirecting|limit)\b"
)
_OTHER_FORMATS = {
    rb"\x80[\x02-\x05]": "a plain pickle, not a file from torch.save",
    rb"\x1f\x8b": "compressed with gzip",
    rb"\x28\xb5\x2f\xfd": "compressed with zstd",
    rb"\xfd7zXZ": "compressed with xz",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY": "a numpy array",
    rb"GGUF": "a GGUF file",
    rb".{257}ustar": "a tar archive",
}


def identify(head: bytes) -> Content:
    if head.startswith(LOCAL_SIGNATURE):
        return "torch-zip" if _TORCH_ZIP.match(head) else "zip"
    if LOCAL_SIGNATURE.startswith(head) or _LEGACY_START.startswith(head):
        return "stub"
    right_bytes = sum(byte == wanted for byte, wanted in zip(head, _LEGACY_START, strict=False))
    has_magic = _MAGIC in head[:32] or head.startswith(b"L%d" % LEGACY_MAGIC_NUMBER)  # Protocol 1 spells it out.
    if has_magic or right_bytes >= len(_LEGACY_START) - _MOST_WRONG_BYTES:
        return "torch-legacy"
    if re.match(rb'\{\s*("|\}|$)', head[8:]) and not any(head[4:8]):
        return "safetensors"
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
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>` writes UTF-16.
    return head.decode("utf-16" if is_wide else "utf-8-sig", errors="replace")


def describe_other(head: bytes) -> str:
    known = (what for start, what in _OTHER_FORMATS.items() if re.match(start, head, re.DOTALL))
    return next(known, "in no format that torchward knows")
