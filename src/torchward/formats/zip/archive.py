"""Examine one of torch's zip archives: which kind it is, which records are intact, and which it needs."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from torchward.findings.units import count
from torchward.formats.errors import CannotJudge, Corrupt, FormatFault, Incomplete, Truncated
from torchward.formats.json_files import read_json
from torchward.formats.pickle.objects import Pickle
from torchward.formats.pickle.reader import OnPairs, read_pickle
from torchward.formats.result import listing
from torchward.formats.source import Source
from torchward.formats.zip import records as zip_records
from torchward.formats.zip.directory import Record, listed_checksums, read_directory
from torchward.formats.zip.record_identity import trustworthy_records
from torchward.formats.zip.scan import HeaderScan, scan

Kind = Literal["save", "script", "export", "package"]

LOADERS: dict[Kind, str] = {
    "save": "torch.load",
    "script": "torch.jit.load",
    "export": "torch.export.load",
    "package": "torch.package.PackageImporter",
}

_VERSIONS = ("version", ".data/version")
_OLD_EXPORT = "serialized_exported_program.json"  # Until torch 2.7, at the top of a plain zip.
_EXPORT_PARTS = ("archive_format", "models/", "data/weights/", "data/constants/", "data/aotinductor/", "data/sample_")
_CLOSING_RECORDS = {*_VERSIONS, "byteorder", ".data/serialization_id"}  # torch writes these even when a save fails.

# The overhead of torch's writer, to estimate the full size of a cut file.
_BYTES_AROUND_A_RECORD = 128
_BYTES_PER_ENTRY = 46
_BYTES_AT_THE_END = 98


@dataclass(frozen=True)
class ArchiveReport:
    """What was found in an archive. Names are relative to the folder `root` inside it."""

    kind: Kind | None
    root: str
    intact: dict[str, Record]
    needs: dict[str, int]  # The size of each record that must be there, or 0 if any size will do.
    pickle: Pickle | None
    fault: FormatFault | None  # The first thing that is wrong.
    doubt: CannotJudge | None  # Why there can be no verdict, although nothing is known to be wrong.
    checksums_failed: bool
    has_gaps: bool  # Whether a record before the last is damaged or unaccounted for.

    @property
    def lost(self) -> list[str]:
        return _lost(self.needs, self.intact)

    @property
    def lost_keys(self) -> set[str]:
        """The storages that the pickle names and that are not intact. An empty storage has nothing to lose."""
        storages = self.pickle.storages if self.pickle else {}
        keys = (name.removeprefix("data/") for name in self.lost if name.startswith("data/"))
        return {key for key in keys if key in storages and storages[key].size}

    @property
    def can_be_rebuilt(self) -> bool:
        """Whether `repair` can make a loadable file. Only a `torch.save` archive is useful with records missing."""
        if self.kind == "save" and self.pickle is not None:
            return True
        is_closed = any(name in self.intact for name in _VERSIONS)
        return self.kind is not None and is_closed and not self.lost and not self.has_gaps and self.doubt is None

    @property
    def has_checksums(self) -> bool:
        return all(record.crc or not record.size for record in self.intact.values())


def examine(source: Source, *, thorough: bool = False, on_pairs: OnPairs | None = None) -> ArchiveReport:
    """Verify an archive's records, and read its pickle. `on_pairs` is passed to `read_pickle`.

    With `thorough`, a record that the directory does not lead to is also searched for by its local header.
    """
    scanned = None
    fault: FormatFault | None = None
    try:
        records = read_directory(source)
        names = [record.name for record in records]
    except FormatFault as error:
        fault, scanned = error, scan(source)
        records, names = scanned.records, scanned.started
    root = _root(names)
    kind = _kind([name.removeprefix(root) for name in names])
    if kind is None and fault is None:
        return ArchiveReport(None, root, {}, {}, None, None, None, False, False)
    failed = zip_records.failed_records(source, records)
    intact = _by_name(records, failed, root)
    if scanned is not None:
        intact = trustworthy_records(source, intact, root, scanned, listed_checksums(source, scanned.stop))
    elif thorough:
        again = scan(source)
        found = _by_name(again.records, zip_records.failed_records(source, again.records), root)
        found = trustworthy_records(source, found, root, again, ((record.name, record.crc) for record in records))
        intact = {name: record for name, record in found.items() if record.crc} | intact
    needs = {"data.pkl": 0} if kind in ("save", "script") else {}
    pickle, doubt = None, None
    has_gaps = len(intact) < len(records) or (scanned is not None and scanned.has_gaps)
    try:
        if needs and "data.pkl" in intact:
            pickle = read_pickle(zip_records.contents(source, intact["data.pkl"]), on_pairs=on_pairs)
            needs |= {f"data/{key}": storage.size for key, storage in pickle.storages.items()}
            if scanned is not None and any(name.module.startswith("__torch__") for name in pickle.globals):
                kind = "script"  # It was cut before its code.
        needs |= _other_needs(source, kind, root, intact)
    except CannotJudge as error:
        doubt = error
    except FormatFault as error:
        fault, has_gaps = fault or Corrupt(str(error)), True
    if scanned is not None and isinstance(fault, Truncated):
        fault = _describe_cut(source, scanned, root, needs if pickle else None)
    fault = fault or _inner_fault(root, names, failed, intact, needs)
    return ArchiveReport(kind, root, intact, needs, pickle, fault, doubt, bool(failed), has_gaps)


def read_saved(source: Source) -> object:
    """Return the object in a `torch.save` archive, as inert `Node`s. No checksum is verified."""
    record = next((record for record in read_directory(source) if record.name.partition("/")[2] == "data.pkl"), None)
    if record is None:
        raise Incomplete("lacks its record data.pkl")
    return read_pickle(zip_records.contents(source, record), keep=True).root


def _root(names: list[str]) -> str:
    roots = Counter(name[: name.find("/") + 1] for name in names[:8])
    return "" if _OLD_EXPORT in names or not roots else roots.most_common(1)[0][0]


def _kind(names: list[str]) -> Kind | None:
    present = set(names)
    if _OLD_EXPORT in present:
        return "export"
    if ".data/extern_modules" in present:
        return "package"
    if "data.pkl" in present or "constants.pkl" in present:
        return "script" if "constants.pkl" in present or any(name.startswith("code/") for name in names) else "save"
    is_closed = not present.isdisjoint(_VERSIONS)
    if "archive_format" in present or (is_closed and any(name.startswith(_EXPORT_PARTS) for name in names)):
        return "export"
    if names[:1] == ["data/0"] and not is_closed:
        return "script"  # TorchScript puts its data first.
    return "save" if is_closed and (present <= _CLOSING_RECORDS or {"data/0", "byteorder"} & present) else None


def _by_name(records: list[Record], failed: list[Record], root: str) -> dict[str, Record]:
    """Index the intact records by name. If two share a name, either one's may be damaged, so both are left out."""
    start = len(root)
    named = {record.name[start:]: record for record in records if record.name.startswith(root)}
    if len(named) < len(records):
        counts = Counter(record.name for record in records)
        failed = failed + [record for record in named.values() if counts[record.name] > 1]
    for record in failed:
        named.pop(record.name[start:], None)
    return named


def _other_needs(source: Source, kind: Kind | None, root: str, intact: dict[str, Record]) -> dict[str, int]:
    needs = {} if not root or any(name in intact for name in _VERSIONS) else {"version": 0}
    if kind == "script":
        needs["constants.pkl"] = 0
        if "constants.pkl" in intact:
            constants = read_pickle(zip_records.contents(source, intact["constants.pkl"])).storages
            needs |= {f"constants/{key}": storage.size for key, storage in constants.items()}
    elif kind == "export" and root:
        needs |= dict.fromkeys(["archive_format", *_exported_payloads(source, intact)], 0)
    return needs


def _exported_payloads(source: Source, intact: dict[str, Record]) -> Iterator[str]:
    for name, record in intact.items():
        if name.endswith(("_weights_config.json", "_constants_config.json")):
            with suppress(AttributeError, KeyError, TypeError):  # Another version's layout.
                for payload in read_json(zip_records.contents(source, record))["config"].values():
                    yield f"{name.rpartition('/')[0]}/{payload['path_name']}"


def _lost(needs: dict[str, int], intact: dict[str, Record]) -> list[str]:
    return [name for name, size in needs.items() if name not in intact or intact[name].size < size]


def _describe_cut(source: Source, scanned: HeaderScan, root: str, needs: dict[str, int] | None) -> FormatFault:
    whole = {record.name for record in scanned.records}
    absent = {root + name: size for name, size in (needs or {}).items() if root + name not in whole}
    directory = sum(_BYTES_PER_ENTRY + len(name.encode()) for name in (*whole, *absent)) + _BYTES_AT_THE_END
    expected = scanned.end + sum(absent.values()) + _BYTES_AROUND_A_RECORD * len(absent) + directory
    if source.size > 64 and not any(source.read(source.size - 64, 64)) and source.size >= expected - directory:
        return Truncated(f"ends in zeros: its last whole record ends at byte {scanned.end:,} of {source.size:,}")
    if needs is None:
        return Truncated(f"is cut short at byte {source.size:,}")
    if source.size >= expected:
        return Corrupt(f"does not end in a zip directory, although it has all of its {source.size:,} bytes")
    return Truncated(f"is cut short at byte {source.size:,} of about {expected:,}")


def _inner_fault(
    root: str, names: Collection[str], failed: list[Record], intact: dict[str, Record], needs: dict[str, int]
) -> FormatFault | None:
    if failed:
        first = min(failed, key=lambda record: record.header_offset)
        which = listing(record.name.removeprefix(root) for record in failed)
        return Corrupt(
            f"fails its checksum in {count(len(failed), 'record')}, from byte {first.header_offset:,}: {which}"
        )
    if len(intact) < len(names) or "\ufffd" in "".join(intact):
        return Corrupt("has a broken zip directory: a record's name is garbled")
    if absent := [name for name in needs if name not in intact]:
        return Incomplete(f"lacks {count(len(absent), 'record')}, as when a save is interrupted: {listing(absent)}")
    if short := _lost(needs, intact):
        return Incomplete(f"has {count(len(short), 'storage')} smaller than its pickle says: {listing(short)}")
    return None
