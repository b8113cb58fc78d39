"""Examining one of torch's zip archives: which kind it is, which records are intact, and which it needs."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from torchward.findings.units import count
from torchward.formats.documents import read_json
from torchward.formats.errors import CannotJudge, Corrupt, Fault, Incomplete, Truncated
from torchward.formats.pickle.objects import Pickle
from torchward.formats.pickle.reader import read_pickle
from torchward.formats.result import listing
from torchward.formats.source import Source
from torchward.formats.zip import records as zip_records
from torchward.formats.zip.directory import Record, listed_checksums, read_directory
from torchward.formats.zip.record_identity import credible
from torchward.formats.zip.scan import Scan, scan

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

# What torch's writer adds to its records' own bytes.
_BYTES_AROUND_A_RECORD = 128
_BYTES_PER_ENTRY = 46
_BYTES_AT_THE_END = 98


@dataclass(frozen=True)
class Archive:
    """Names are relative to `root`. `needs` has the size of each record that must be there, or 0 for any size.

    `fault` is the first thing that is wrong. `doubt` is why there is no verdict, if nothing is.
    `has_gaps` says that a record is damaged or unaccounted for, other than at the end.
    """

    kind: Kind | None
    root: str
    intact: dict[str, Record]
    needs: dict[str, int]
    pickle: Pickle | None
    fault: Fault | None
    doubt: CannotJudge | None
    checksums_failed: bool
    has_gaps: bool

    @property
    def lost(self) -> list[str]:
        return _lost(self.needs, self.intact)

    @property
    def can_be_rebuilt(self) -> bool:
        """Only a `torch.save` archive is of use without all of its records."""
        if self.kind == "save" and self.pickle is not None:
            return True
        is_closed = any(name in self.intact for name in _VERSIONS)
        return self.kind is not None and is_closed and not self.lost and not self.has_gaps and self.doubt is None

    @property
    def has_checksums(self) -> bool:
        return all(record.crc or not record.size for record in self.intact.values())


def examine(source: Source, *, thorough: bool = False) -> Archive:
    """With `thorough`, a record that the directory fails to give is also looked for by its own header."""
    scanned = None
    fault: Fault | None = None
    try:
        records = read_directory(source)
        names = [record.name for record in records]
    except Fault as error:
        fault, scanned = error, scan(source)
        records, names = scanned.records, scanned.started
    root = _root(names)
    kind = _kind([name.removeprefix(root) for name in names])
    if kind is None and fault is None:
        return Archive(None, root, {}, {}, None, None, None, False, False)
    failed = zip_records.failing(source, records)
    intact = _by_name(records, failed, root)
    if scanned is not None:
        intact = credible(source, intact, root, scanned, listed_checksums(source, scanned.stop))
    elif thorough:
        again = scan(source)
        found = _by_name(again.records, zip_records.failing(source, again.records), root)
        found = credible(source, found, root, again, ((record.name, record.crc) for record in records))
        intact = {name: record for name, record in found.items() if record.crc} | intact
    needs = {"data.pkl": 0} if kind in ("save", "script") else {}
    pickle, doubt = None, None
    has_gaps = len(intact) < len(records) or (scanned is not None and scanned.has_gaps)
    try:
        if needs and "data.pkl" in intact:
            pickle = read_pickle(zip_records.contents(source, intact["data.pkl"]))
            needs |= {f"data/{key}": storage.size for key, storage in pickle.storages.items()}
            if scanned is not None and any(name.module.startswith("__torch__") for name in pickle.globals):
                kind = "script"  # It was cut before its code.
        needs |= _other_needs(source, kind, root, intact)
    except CannotJudge as error:
        doubt = error
    except Fault as error:
        fault, has_gaps = fault or Corrupt(str(error)), True
    if scanned is not None and isinstance(fault, Truncated):
        fault = _describe_cut(source, scanned, root, needs if pickle else None)
    fault = fault or _inner_fault(root, names, failed, intact, needs)
    return Archive(kind, root, intact, needs, pickle, fault, doubt, bool(failed), has_gaps)


def read_saved(source: Source) -> object:
    """The object in a `torch.save` archive, as inert `pickles.Node`s. No checksum is verified."""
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
    """Of two records with one name, one has a damaged name, and there is no telling which."""
    start = len(root)
    named = {record.name[start:]: record for record in records if record.name.startswith(root)}
    if len(named) < len(records):
        failed = failed + [named[name[start:]] for name in _repeated(records) if name.startswith(root)]
    for record in failed:
        named.pop(record.name[start:], None)
    return named


def _repeated(records: list[Record]) -> list[str]:
    return [name for name, times in Counter(record.name for record in records).items() if times > 1]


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


def _describe_cut(source: Source, scanned: Scan, root: str, needs: dict[str, int] | None) -> Fault:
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
) -> Fault | None:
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
