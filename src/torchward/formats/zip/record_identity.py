"""Decide which of the records found by a scan really are what their names say.

A record's own checksum follows its bytes and does not cover its name. So the checksum also matches if the bytes
belong to another record, or to another save of the same model, as after resuming the download of a file that changed.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from torchward.formats.source import Source
from torchward.formats.zip import records as zip_records
from torchward.formats.zip.directory import Record
from torchward.formats.zip.scan import HeaderScan

_LONGEST_SETTING = 64
_SETTINGS = {
    "byteorder": re.compile(rb"little|big"),
    "version": re.compile(rb"\d{1,2}\s*"),
    ".data/version": re.compile(rb"\d{1,2}\s*"),
    ".data/serialization_id": re.compile(rb"\d+"),
}


def trustworthy_records(
    source: Source, intact: dict[str, Record], root: str, scanned: HeaderScan, listed: Iterable[tuple[str, int]]
) -> dict[str, Record]:
    """Filter `intact`, whose names are relative to `root`. `listed` is what is left of the directory."""
    suspects = _contradicted(intact, listed) | _malformed_settings(source, intact)
    if ".format_version" in intact:  # Before that record, torch wrote storages in the order of their names as text.
        suspects |= _out_of_order(scanned, root)
    return {name: record for name, record in intact.items() if name not in suspects}


def _contradicted(intact: dict[str, Record], listed: Iterable[tuple[str, int]]) -> set[str]:
    checksums = defaultdict(list)
    for name, crc in listed:
        checksums[name.partition("/")[2]].append(crc)  # Another save may have had another root.
    return {
        name
        for name, record in intact.items()
        if record.crc and name in checksums and not any(_agree(record.crc, crc) for crc in checksums[name])
    }


def _agree(own: int, listed: int) -> bool:
    """Allow the listed checksum one damaged byte, or all zeros. Other data comes this close once in 4 million."""
    return not listed or (own ^ listed).to_bytes(4, "little").count(0) >= 3


def _malformed_settings(source: Source, intact: dict[str, Record]) -> set[str]:
    return {
        name
        for name, shape in _SETTINGS.items()
        if (record := intact.get(name))
        and (record.size > _LONGEST_SETTING or not shape.fullmatch(b"".join(zip_records.chunks(source, record))))
    }


def _out_of_order(scanned: HeaderScan, root: str) -> set[str]:
    """Return the storages that are out of numerical order, which may be others under a damaged name.

    If bytes were dropped, the last storage before the jump may also hold the bytes of a later one.
    """
    prefix = f"{root}data/"
    keys = [name.removeprefix(prefix) for name in scanned.started if name.startswith(prefix)]
    before, after = ["-1", *keys], [*keys[1:], None]
    return {
        f"data/{key}"
        for previous, key, following in zip(before, keys, after, strict=False)
        if _successor(key) != following and (_successor(previous) != key or (following and not scanned.has_gaps))
    }


def _successor(key: str) -> str:
    return str(int(key) + 1) if len(key) < 20 and key.isascii() and key.removeprefix("-").isdigit() else ""
