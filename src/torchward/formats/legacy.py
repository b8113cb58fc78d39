"""The format that `torch.save` wrote before 1.6: five pickles, then each storage behind its element count."""

from dataclasses import dataclass

from torchward.findings.units import count
from torchward.formats.damage import damaged, repair_fix
from torchward.formats.faults import CannotJudge, Corrupt, Fault, Truncated
from torchward.formats.identify import LEGACY_MAGIC_NUMBER
from torchward.formats.loading_advice import advise_on_pickle
from torchward.formats.pickles import Node, Pickle, read_pickle
from torchward.formats.result import CheckResult
from torchward.formats.source import Source
from torchward.formats.tensors import tensors_in

_VERSION = 1001
_COUNT_BYTES = 8


@dataclass(frozen=True)
class Legacy:
    """`offsets` says where the bytes of each whole storage start."""

    pickle_offset: int
    pickle: Pickle
    offsets: dict[str, int]
    fault: Fault | None

    @property
    def lost_keys(self) -> set[str]:
        return {key for key, storage in self.pickle.storages.items() if storage.size and key not in self.offsets}


def examine(source: Source) -> Legacy:
    """Raises a `Fault` if the saved object's own pickle cannot be read."""
    cut = Truncated(f"is cut short at byte {source.size:,}, before its tensors")
    try:
        magic = read_pickle(source)
        version = read_pickle(source, magic.end)
        if (magic.root, version.root) != (LEGACY_MAGIC_NUMBER, _VERSION):
            raise Corrupt("has a broken magic number")
        start = read_pickle(source, version.end).end
        pickle = read_pickle(source, start)
    except Truncated:
        raise cut from None
    try:
        order = read_pickle(source, pickle.end, keep=True)
    except Fault as fault:
        return Legacy(start, pickle, {}, cut if isinstance(fault, Truncated) else fault)
    keys = order.root.items if isinstance(order.root, Node) else [None]
    if not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(pickle.storages):
        return Legacy(start, pickle, {}, Corrupt("lists other storages than its pickle names"))
    return Legacy(start, pickle, *_find_storages(source, pickle, keys, order.end))


def _find_storages(
    source: Source, pickle: Pickle, keys: list[str], position: int
) -> tuple[dict[str, int], Fault | None]:
    offsets: dict[str, int] = {}
    miscounted = []
    for previous, key in zip(["", *keys], keys, strict=False):
        storage = pickle.storages[key]
        if position + _COUNT_BYTES <= source.size:
            stated = int.from_bytes(source.read(position, _COUNT_BYTES), "little")
            if stated != storage.count:
                miscounted.append(position)
                if stated == 0:  # A run of zeros, which most likely began in the storage before.
                    offsets.pop(previous, None)
            elif position + _COUNT_BYTES + storage.size <= source.size:
                offsets[key] = position + _COUNT_BYTES
        position += _COUNT_BYTES + storage.size
    if miscounted:
        return offsets, Corrupt(
            f"has a wrong length for {count(len(miscounted), 'storage')}, from byte {miscounted[0]:,}"
        )
    if position > source.size:
        return offsets, Truncated(f"is cut short at byte {source.size:,} of {position:,}")
    return offsets, None


def verify_legacy(source: Source, path: str) -> CheckResult:
    legacy = examine(source)
    if legacy.fault is None:
        summary = "is in torch's legacy format: it is complete, and the format has no checksums"
        findings = tuple(advise_on_pickle(path, legacy.pickle))
        return CheckResult(path, "torch-legacy", "ok", "structure", summary, (), "torch.load", findings)
    try:
        root = read_pickle(source, legacy.pickle_offset, keep=True).root
        tensors = list(dict.fromkeys(tensor.name for tensor in tensors_in(root, legacy.lost_keys)))
    except CannotJudge:
        tensors = [f"storage {key}" for key in sorted(legacy.lost_keys)]
    return damaged(path, "torch-legacy", legacy.fault, tensors=tensors, repair=repair_fix(path, partial=bool(tensors)))
