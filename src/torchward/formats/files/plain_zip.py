"""Verify a zip that is not torch's: one from `numpy.savez`, from stable-baselines3, or any other."""

import io
from contextlib import suppress

from torchward.findings.units import count
from torchward.formats.damage import damaged
from torchward.formats.errors import CannotJudge, Corrupt, FormatFault, Incomplete, Truncated
from torchward.formats.files import npy
from torchward.formats.files.contents import Inventory
from torchward.formats.files.identify import NPY_MAGIC
from torchward.formats.json_files import read_json
from torchward.formats.result import CheckResult, Format, listing
from torchward.formats.source import Source
from torchward.formats.zip import records as zip_records
from torchward.formats.zip.directory import DEFLATED, STORED, Record, read_directory

_ENCRYPTED = 0x1
_SB3_FIRST_RECORDS = frozenset({"data", "pytorch_variables.pth", "policy.pth"})
_SB3_VERSION = "_stable_baselines3_version"  # It is written after the weights and the optimizers.


def verify_plain_zip(source: Source, path: str, inventory: Inventory) -> CheckResult:
    if int.from_bytes(source.read(6, 1), "little") & _ENCRYPTED:
        raise CannotJudge("is an encrypted zip archive")
    try:
        records = {record.name: record for record in read_directory(source)}
    except FormatFault:
        # The end record that was found may be that of a zip inside this one, so both faults suggest a cut.
        raise Truncated(f"is cut short: its {source.size:,} bytes do not end in its zip directory") from None
    if any(record.method not in (STORED, DEFLATED) for record in records.values()):
        raise CannotJudge("is a zip archive with a compression that torchward does not read")
    is_npz = bool(records) and all(name.endswith(".npy") for name in records)
    format: Format = "npz" if is_npz else "zip"
    if failed := [record.name for record in zip_records.failed_records(source, records.values())]:
        fault = Corrupt(f"fails its checksum in {count(len(failed), 'file')}: {listing(failed)}")
        return damaged(path, format, fault, verified="contents")
    what, loader = "a zip archive", None
    if is_npz:
        what, loader = "a numpy archive", "numpy.load"
        for record in records.values():
            _check_array(source, record, inventory)
    elif _SB3_VERSION in records:
        what, loader = "a stable-baselines3 model", "BaseAlgorithm.load"
        inventory.has_weights = inventory.has_optimizer = True
        with suppress(FormatFault, CannotJudge, LookupError, TypeError):
            inventory.add_number("step", read_json(zip_records.contents(source, records["data"]))["num_timesteps"])
    elif "data" in records and (len(records) == 1 or len(_SB3_FIRST_RECORDS.intersection(records)) > 1):
        raise CannotJudge(f"may be an unfinished stable-baselines3 model: it lacks {_SB3_VERSION}")
    return CheckResult(path, format, "ok", "contents", f"is {what}: every checksum matches", (), loader)


def _check_array(source: Source, record: Record, inventory: Inventory) -> None:
    """Compare an array's size with its header. An interrupted `savez` leaves a valid zip with a short last array."""
    head = b""
    for chunk in zip_records.chunks(source, record):
        if len(head := head + chunk) > npy.MAX_HEADER_BYTES:
            break
    if not NPY_MAGIC.startswith(head[: len(NPY_MAGIC)]):
        raise CannotJudge(f"holds {record.name}, which is not a numpy array")
    name = record.name.removesuffix(".npy")
    inventory.add_array_names([name])
    with suppress(Truncated):
        start, length = npy.read_header(Source(io.BytesIO(head)))
        if start + (length or 0) <= record.size:
            if length in (4, 8) and b"'<i" in head[:start]:
                inventory.add_number(name, int.from_bytes(head[start:], "little", signed=True))
            return
    raise Incomplete(f"holds only a part of {record.name}, as when a save is interrupted")
