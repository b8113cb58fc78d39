"""Give the verdict on one file, in whichever format it is."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO

from torchward.findings import Fix
from torchward.findings.text import shell_path
from torchward.findings.units import count, format_size
from torchward.formats.damage import damaged, error
from torchward.formats.discovery import names
from torchward.formats.errors import CannotJudge, Corrupt, FormatFault, Incomplete, Truncated
from torchward.formats.files.contents import Inventory
from torchward.formats.files.identify import HEAD_BYTES, Content, as_text, describe_other, identify
from torchward.formats.result import CheckResult, Format, unknown
from torchward.formats.source import ReadPass, Source, open_source
from torchward.formats.zip.directory import read_directory
from torchward.storage import locations


def verify_path(path: str, read_pass: ReadPass) -> CheckResult:
    """Return the verdict on the file at a path or URL. Raises `OSError` if it cannot be read."""
    if not locations.is_url(path) and not os.path.isfile(path):
        if is_dangling(path):
            return damaged(path, "unknown", Incomplete(f"is a link to {os.readlink(path)}, which is not there"))
        os.stat(path)
        return unknown(path, "is a pipe or a device, not a file")
    with open_source(path, read_pass) as source:
        return _verify(source, path)


def verify_file(file: BinaryIO, name: str) -> CheckResult:
    """Return the verdict on an open, seekable file, read from its current position. The position is restored."""
    position = file.tell()
    try:
        whole = Source(file)
        return _verify(whole.part(position, whole.size), name)
    finally:
        file.seek(position)


def is_dangling(path: str) -> bool:
    """Whether `path` is a symbolic link to nothing."""
    try:
        return os.path.islink(path) and not os.stat(path)
    except FileNotFoundError:
        return True


def format_of(source: Source, path: str) -> Format:
    """Return the format that a file is in, or was in before its first bytes were damaged."""
    head, name = source.read(0, HEAD_BYTES), os.path.basename(path)
    content = identify(head)
    if content == "torch-zip" or content == "torch-legacy" or content == "safetensors":
        return content
    if content == "zip":
        if names.has_torch_name(name) or _lists_torch_records(source, all):
            return "torch-zip"
        return "npz" if name.endswith(".npz") else "zip"
    if content in ("lfs-pointer", "web-page", "message"):
        return "unknown"
    if content in ("zeros", "other") and _lists_torch_records(source, any):
        return "torch-zip"
    is_safetensors = name.endswith(".safetensors") or (head[8:10] == b'{"' and b'"data_offsets"' in head)
    if is_safetensors and (content not in ("stub", "zeros") or 0 < source.size <= 8):
        return "safetensors"
    if content == "pickle" or content == "compressed":
        return "joblib" if ".joblib" in name else "pickle"
    return "npy" if content == "npy" else "unknown"


def _lists_torch_records(source: Source, quantifier: Callable[[list[bool]], bool]) -> bool:
    """Whether a zip directory lists `all` or `any` of the two records that every torch archive has."""
    with suppress(FormatFault, CannotJudge):
        listed = [record.name for record in read_directory(source)]
        return quantifier([any(name.endswith(end) for name in listed) for end in ("/data.pkl", "/version")])
    return False


def _verify(source: Source, path: str) -> CheckResult:
    format, inventory = format_of(source, path), Inventory()
    try:
        result = _verifier(format)(source, path, inventory)
    except FormatFault as fault:
        result = damaged(path, format, fault)
    except CannotJudge as reason:
        result = unknown(path, reason, format)
    holds = inventory.holds or names.holds_by_name(os.path.basename(path))
    return replace(result, holds=holds, step=inventory.step, epoch=inventory.epoch)


def _verifier(format: Format) -> Callable[[Source, str, Inventory], CheckResult]:
    if format == "torch-zip":
        from torchward.formats.files.torch_zip import verify_torch_zip

        return verify_torch_zip
    from torchward.formats.files import legacy, npy, plain_pickle, plain_zip, safetensors

    return {
        "torch-legacy": legacy.verify_legacy,
        "safetensors": safetensors.verify_safetensors,
        "pickle": plain_pickle.verify_pickle,
        "joblib": plain_pickle.verify_pickle,
        "npy": npy.verify_npy,
        "npz": plain_zip.verify_plain_zip,
        "zip": plain_zip.verify_plain_zip,
    }.get(format, _verify_other)


def _verify_other(source: Source, path: str, inventory: Inventory) -> CheckResult:
    head, name = source.read(0, HEAD_BYTES), os.path.basename(path)
    content = identify(head)
    if content == "stub":
        fault = Truncated(f"is cut short at byte {source.size}" if source.size else "is empty")
        return damaged(path, "unknown", fault, verified="none")
    if content == "zeros":
        if not any(chunk.strip(b"\0") for chunk in source.chunks(0, source.size)):
            zeros = f"holds only zeros, {count(source.size, 'byte')} of them: its space was allocated but never written"
            return damaged(path, "unknown", Corrupt(zeros), verified="none")
        if names.has_torch_name(name) and not name.endswith(".bin"):
            return damaged(path, "unknown", Corrupt("starts with zeros, where its header should be"), verified="none")
    if content in ("lfs-pointer", "web-page", "message"):
        return _foreign(path, content, as_text(head))
    return unknown(path, f"is {describe_other(head)}")


def _foreign(path: str, content: Content, text: str) -> CheckResult:
    """Return the result for text that a failed download or clone left in the place of a checkpoint."""
    folder, name = os.path.split(path)
    if content == "lfs-pointer":
        size = re.search(r"^size (\d{1,20})", text, re.MULTILINE)
        real_file = f"{format_size(int(size[1]))} file" if size else "file"
        summary = f"is a Git LFS pointer, not the {real_file} that it stands for"
        fix = Fix("Fetch the file itself.", f"git -C {shell_path(folder or '.')} lfs pull")
        finding = error("git-lfs-pointer", f"{path} {summary}.", fixes=[fix])
    elif names.is_never_a_checkpoint(name):
        return unknown(path, "is text, not a checkpoint")
    else:
        summary = f"is {'a web page' if content == 'web-page' else 'a text message'}, not a checkpoint"
        title = re.search(r"<title[^>]*>([^<]+)", text, re.IGNORECASE)
        quote = " ".join((title[1] if title else text).split())[:120]
        fix = Fix(
            "Download it again from the file's own address, not its page's, and log in if the server asks you to."
        )
        finding = error("not-a-checkpoint", f"{path} {summary}.", details=[f"it says: {quote}"], fixes=[fix])
    return CheckResult(path, "unknown", "foreign", "none", summary, findings=(finding,))
