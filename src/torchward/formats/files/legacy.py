"""Verify the format that `torch.save` wrote before 1.6: five pickles, then each storage after its element count."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torchward.findings.units import count
from torchward.formats.damage import damaged, repair_fix
from torchward.formats.errors import CannotJudge, Corrupt, FormatFault, Truncated
from torchward.formats.files.contents import Inventory
from torchward.formats.files.identify import LEGACY_MAGIC_NUMBER
from torchward.formats.files.loading_advice import advise_on_pickle
from torchward.formats.pickle.objects import Node, Pickle, Storage
from torchward.formats.pickle.reader import OnPairs, read_pickle
from torchward.formats.pickle.tensors import tensors_in
from torchward.formats.result import CheckResult
from torchward.formats.source import Source

_VERSION = 1001
_COUNT_BYTES = 8


@dataclass(frozen=True)
class LegacyReport:
    """What was found in a legacy file. `offsets` has the start of each storage that is whole."""

    pickle_offset: int
    pickle: Pickle
    offsets: dict[str, int]
    fault: FormatFault | None

    @property
    def lost_keys(self) -> set[str]:
        return {key for key, storage in self.pickle.storages.items() if storage.size and key not in self.offsets}


def examine(source: Source, on_pairs: OnPairs | None = None) -> LegacyReport:
    """Read the pickles and find the storages. Raises a `FormatFault` if the object's pickle cannot be read."""
    cut = Truncated(f"is cut short at byte {source.size:,}, before its tensors")
    try:
        magic = read_pickle(source)
        version = read_pickle(source, magic.end)
        if (magic.root, version.root) != (LEGACY_MAGIC_NUMBER, _VERSION):
            raise Corrupt("has a broken magic number")
        start = read_pickle(source, version.end).end
        pickle = read_pickle(source, start, on_pairs=on_pairs)
    except Truncated:
        raise cut from None
    try:
        order = read_pickle(source, pickle.end, keep=True)
    except FormatFault as fault:
        return LegacyReport(start, pickle, {}, cut if isinstance(fault, Truncated) else fault)
    keys: list[Any] = order.root.items if isinstance(order.root, Node) else [None]
    if not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(pickle.storages):
        return LegacyReport(start, pickle, {}, Corrupt("lists other storages than its pickle names"))
    return LegacyReport(start, pickle, *_find_storages(source, [pickle.storages[key] for key in keys], order.end))


def _find_storages(source: Source, storages: list[Storage], start: int) -> tuple[dict[str, int], FormatFault | None]:
    *starts, end = accumulate((_COUNT_BYTES + storage.size for storage in storages), initial=start)
    counts = [source.read(position, _COUNT_BYTES) for position in starts]
    wrong = [
        not storage.count.to_bytes(_COUNT_BYTES, "little").startswith(stated)
        for storage, stated in zip(storages, counts, strict=True)
    ]
    offsets = {}
    # A wrong count also casts doubt on the storage before it, in which bytes may have been added, dropped or zeroed.
    # That storage is trusted if only the count is wrong, and the next count is where it should be.
    in_place = [
        *(len(stated) == _COUNT_BYTES and not bad for stated, bad in zip(counts, wrong, strict=True)),
        end == source.size,
    ]
    for number, storage in enumerate(storages):
        after = number + 1
        in_doubt = after < len(storages) and wrong[after] and not (any(counts[after]) and in_place[after + 1])
        if not wrong[number] and not in_doubt and starts[number] + _COUNT_BYTES + storage.size <= source.size:
            offsets[storage.key] = starts[number] + _COUNT_BYTES
    if any(wrong):
        first = starts[wrong.index(True)]
        return offsets, Corrupt(f"has a wrong length for {count(sum(wrong), 'storage')}, from byte {first:,}")
    return offsets, Truncated(f"is cut short at byte {source.size:,} of {end:,}") if end > source.size else None


def verify_legacy(source: Source, path: str, inventory: Inventory) -> CheckResult:
    legacy = examine(source, inventory.add_pairs)
    inventory.is_complete = True
    if legacy.fault is None:
        summary = "is in torch's legacy format: it is complete, and the format has no checksums"
        findings = tuple(advise_on_pickle(path, legacy.pickle))
        return CheckResult(path, "torch-legacy", "ok", "structure", summary, (), "torch.load", findings)
    try:
        root = read_pickle(source, legacy.pickle_offset, keep=True).root
        tensors = list(dict(tensors_in(root, legacy.lost_keys)))
    except CannotJudge:
        tensors = [f"storage {key}" for key in sorted(legacy.lost_keys)]
    return damaged(path, "torch-legacy", legacy.fault, tensors=tensors, repair=repair_fix(path, partial=bool(tensors)))
