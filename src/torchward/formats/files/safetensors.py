"""Verify a safetensors file: the length of a JSON header, the header, then the tensors. It has no checksums."""

import io
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchward.formats.damage import LOST_TENSORS_KEY, damaged, partial_copy, repair_fix
from torchward.formats.errors import CannotJudge, Corrupt, FormatFault, Truncated
from torchward.formats.files.contents import Inventory
from torchward.formats.files.loading_advice import wrong_loader
from torchward.formats.json_files import read_json, read_names
from torchward.formats.result import CheckResult
from torchward.formats.source import Source

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
MAX_DIMENSIONS = 1024

LOADER = "safetensors.torch.load_file"
METADATA = "__metadata__"
_LENGTH_BYTES = 8
_BITS = {
    dtype: bits
    for bits, dtypes in {
        4: "F4",
        6: "F6_E2M3 F6_E3M2",
        8: "BOOL U8 I8 F8_E5M2 F8_E4M3 F8_E8M0 F8_E4M3FNUZ F8_E5M2FNUZ",
        16: "I16 U16 F16 BF16",
        32: "I32 U32 F32",
        64: "I64 U64 F64 C64",
    }.items()
    for dtype in dtypes.split()
}


class TensorSlot(NamedTuple):
    """One tensor. `begin` and `end` count from the end of the header."""

    begin: int
    end: int
    name: str
    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class SafetensorsReport:
    """What was found in a file. `has_surplus` means that it is longer than its header says."""

    data_offset: int
    metadata: dict[str, str] | None
    whole: list[TensorSlot]
    lost: list[str]
    fault: FormatFault | None
    has_surplus: bool

    @property
    def names(self) -> list[str]:
        return [*(slot.name for slot in self.whole), *self.lost]

    @property
    def lost_earlier(self) -> list[str]:
        """The tensors that `repair --partial` left out when it wrote this file."""
        listed = (self.metadata or {}).get(LOST_TENSORS_KEY, "[]")
        return read_names(Source(io.BytesIO(listed.encode(errors="replace"))))


def examine(source: Source) -> SafetensorsReport:
    """Read the header and find the tensors that are whole. Raises a `FormatFault` if the header cannot be read."""
    length = int.from_bytes(source.read(0, _LENGTH_BYTES), "little")
    data_offset = _LENGTH_BYTES + length
    if length > MAX_HEADER_BYTES:
        raise Corrupt(f"claims a header of {length:,} bytes, past the format's limit of {MAX_HEADER_BYTES:,}")
    if data_offset > source.size:
        raise Truncated(f"is cut short at byte {source.size:,}, inside its header")
    header = read_json(source.part(_LENGTH_BYTES, length))
    if not isinstance(header, dict):
        raise Corrupt("has a header that is not a JSON object")
    metadata = header.pop(METADATA, None)
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        raise Corrupt(f"has {METADATA} that is not text")
    slots = sorted(slot for name, entry in header.items() if (slot := _slot(name, entry)))
    available, end = source.size - data_offset, slots[-1].end if slots else 0
    # A tensor's offsets are trusted if it touches a neighbour on either side. The other neighbour may be lost.
    gapless = [slot.begin == before for slot, before in zip(slots, [0, *(slot.end for slot in slots)], strict=False)]
    placed = [
        slot for slot, *sides in zip(slots, gapless, [*gapless[1:], end == available], strict=False) if any(sides)
    ]
    whole = [slot for slot in placed if slot.end <= available or slot.begin == slot.end]
    if sum(slot.end - slot.begin for slot in whole) > available:
        whole = []
    kept = {slot.name for slot in whole}
    fault: FormatFault | None = None
    is_consistent = len(slots) == len(header) and all(gapless)
    if not is_consistent:
        fault = Corrupt("has a header whose shapes and offsets contradict each other")
    elif end > available:
        fault = Truncated(f"is cut short at byte {source.size:,} of {data_offset + end:,}")
    elif end < available:
        fault = Corrupt(f"is {available - end:,} bytes longer than its header says")
    lost = [name for name in header if name not in kept]
    return SafetensorsReport(data_offset, metadata, whole, lost, fault, is_consistent and end < available)


def _slot(name: str, entry: Any) -> TensorSlot | None:
    try:
        dtype, shape, (begin, end) = entry["dtype"], entry["shape"], entry["data_offsets"]
        numbers = [*shape, begin, end]
    except (KeyError, TypeError, ValueError):
        return None
    are_sizes = all(type(number) is int and 0 <= number < 1 << 64 for number in numbers)
    if type(dtype) is not str or type(shape) is not list or not are_sizes:
        return None
    if len(shape) > MAX_DIMENSIONS:
        raise CannotJudge(f"has a tensor past the limit of {MAX_DIMENSIONS:,} dimensions")
    if dtype not in _BITS:
        raise CannotJudge(f"has a dtype that torchward does not know, {dtype[:20]}")
    return TensorSlot(begin, end, name, dtype, shape) if math.prod(shape) * _BITS[dtype] == 8 * (end - begin) else None


def verify_safetensors(source: Source, path: str, inventory: Inventory) -> CheckResult:
    report = examine(source)
    inventory.add_array_names(report.names)
    for key, value in (report.metadata or {}).items():
        inventory.add_number(key, int(value) if value.isdecimal() and len(value) < 19 else None)
    if report.fault is not None:
        repair = None if report.has_surplus else repair_fix(path, partial=bool(report.lost))
        return damaged(path, "safetensors", report.fault, tensors=report.lost, repair=repair)
    if lost := report.lost_earlier:
        return partial_copy(path, "safetensors", "structure", LOADER, lost)
    findings = []
    if not path.endswith(".safetensors"):
        findings.append(wrong_loader(path, "a safetensors file, whatever its name says", f"{LOADER}({path!r})"))
    summary = "is a safetensors file: it is complete, and the format has no checksums"
    return CheckResult(path, "safetensors", "ok", "structure", summary, (), LOADER, tuple(findings))
