"""The verdict on one file, whatever it turns out to be."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

from torchward.findings import Fix
from torchward.findings.text import shell_path
from torchward.findings.units import count, format_size
from torchward.formats.damage import certain, damaged
from torchward.formats.errors import CannotJudge, Corrupt, Fault, Incomplete, Truncated
from torchward.formats.identify import HEAD_BYTES, Content, as_text, describe_other, identify
from torchward.formats.result import CheckResult, Format, unknown
from torchward.formats.source import Meter, Source
from torchward.formats.zip.directory import read_directory
from torchward.storage import locations

_SHORTEST_SIGN_OF_TORCH = 128


def verify_path(path: str, meter: Meter) -> CheckResult:
    if not locations.is_url(path) and not os.path.isfile(path):
        if is_dangling(path):
            return damaged(path, "unknown", Incomplete(f"is a link to {os.readlink(path)}, which is not there"))
        os.stat(path)
        return unknown(path, "is a pipe or a device, not a file")
    with locations.open_read(path) as file:
        return _verify(Source(file, meter), path)


def verify_file(file: BinaryIO, name: str) -> CheckResult:
    """The verdict on an open, seekable file, from its position, which is kept."""
    position = file.tell()
    try:
        whole = Source(file)
        return _verify(whole.part(position, whole.size), name)
    finally:
        file.seek(position)


def is_dangling(path: str) -> bool:
    try:
        return os.path.islink(path) and not os.stat(path)
    except FileNotFoundError:
        return True


def format_of(source: Source, path: str) -> Format:
    """The format that a file is in, or was in before its first bytes were damaged."""
    head = source.read(0, HEAD_BYTES)
    content = identify(head)
    if content == "torch-zip" or content == "torch-legacy" or content == "safetensors":
        return content
    if content == "zip":
        is_ours = _has_checkpoint_name(path) or source.size < _SHORTEST_SIGN_OF_TORCH
        return "torch-zip" if is_ours or _has_torch_directory(source) else "unknown"
    if content in ("zeros", "other") and _has_torch_directory(source):
        return "torch-zip"
    is_safetensors = path.endswith(".safetensors") or (head[8:10] == b'{"' and b'"data_offsets"' in head)
    return "safetensors" if is_safetensors and (content == "other" or 0 < source.size <= 8) else "unknown"


def _has_torch_directory(source: Source) -> bool:
    with suppress(Fault, CannotJudge):
        return any(record.name.endswith(("/data.pkl", "/version")) for record in read_directory(source))
    return False


def _verify(source: Source, path: str) -> CheckResult:
    format = format_of(source, path)
    try:
        return _verifier(format)(source, path)
    except Fault as fault:
        return damaged(path, format, fault)
    except CannotJudge as reason:
        return unknown(path, reason, format)


def _verifier(format: Format) -> Callable[[Source, str], CheckResult]:
    if format == "torch-zip":
        from torchward.formats.zip.verify import verify_zip

        return verify_zip
    from torchward.formats.legacy import verify_legacy
    from torchward.formats.safetensors import verify_safetensors

    return {"torch-legacy": verify_legacy, "safetensors": verify_safetensors}.get(format, _verify_other)


def _has_checkpoint_name(path: str) -> bool:
    from torchward.formats.discovery.names import is_checkpoint_name

    return is_checkpoint_name(os.path.basename(path))


def _verify_other(source: Source, path: str) -> CheckResult:
    head = source.read(0, HEAD_BYTES)
    content = identify(head)
    if content == "stub":
        fault = Truncated(f"is cut short at byte {source.size}" if source.size else "is empty")
        return damaged(path, "unknown", fault, verified="none")
    if content == "zeros":
        if not any(chunk.strip(b"\0") for chunk in source.chunks(0, source.size)):
            zeros = f"holds only zeros, {count(source.size, 'byte')} of them: its space was allotted, but never written"
            return damaged(path, "unknown", Corrupt(zeros), verified="none")
        if _has_checkpoint_name(path) and not path.endswith(".bin"):
            return damaged(path, "unknown", Corrupt("starts with zeros, where its header should be"), verified="none")
    if content in ("lfs-pointer", "web-page", "message"):
        return _foreign(path, content, as_text(head))
    return unknown(
        path, "is a zip archive, but not one of torch's" if content == "zip" else f"is {describe_other(head)}"
    )


def _foreign(path: str, content: Content, text: str) -> CheckResult:
    from torchward.formats.discovery.names import is_never_a_checkpoint

    folder, name = os.path.split(path)
    if content == "lfs-pointer":
        size = re.search(r"^size (\d{1,20})", text, re.MULTILINE)
        summary = (
            f"is a Git LFS pointer, not the {f'{format_size(int(size[1]))} ' if size else ''}file that it stands for"
        )
        fix = Fix("Fetch the file itself.", f"git -C {shell_path(folder or '.')} lfs pull")
        finding = certain("git-lfs-pointer", f"{path} {summary}.", fixes=[fix])
    elif is_never_a_checkpoint(name):
        return unknown(path, "is text, not a checkpoint")
    else:
        summary = f"is {'a web page' if content == 'web-page' else 'a text message'}, not a checkpoint"
        title = re.search(r"<title[^>]*>([^<]+)", text, re.IGNORECASE)
        quote = " ".join((title[1] if title else text).split())[:120]
        fix = Fix(
            "Download it again from the file's own address, not its page's, and log in if the server asks for that."
        )
        finding = certain("not-a-checkpoint", f"{path} {summary}.", details=[f"it says: {quote}"], fixes=[fix])
    return CheckResult(path, "unknown", "foreign", "none", summary, findings=(finding,))
