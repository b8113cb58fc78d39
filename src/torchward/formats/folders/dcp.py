"""Verify a `torch.distributed.checkpoint` folder. The pickle `.metadata` says where in the shards each item is."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torchward.findings.units import count
from torchward.formats.damage import damaged, missing_file
from torchward.formats.errors import CannotJudge, Corrupt, FormatFault, Incomplete, Truncated
from torchward.formats.files.verify import format_of
from torchward.formats.json_files import is_inside
from torchward.formats.pickle.reader import read_pickle
from torchward.formats.result import CheckResult, Verified, listing
from torchward.formats.source import ReadPass, Source, open_source
from torchward.formats.zip.archive import examine
from torchward.storage import locations

MAX_METADATA_OPCODES = 200_000_000  # About three million items.

LOADER = "torch.distributed.checkpoint.load"
METADATA_NAME = ".metadata"
METADATA = re.compile(r"(?:__(\d+))?\.metadata")
SHARD = re.compile(r"__(\d+)_\d+\.distcp")
_TRAILER = re.compile(rb"\ntorchward-crc32 ([0-9a-f]{8})\n")  # `Checkpoints` appends this checksum to the pickle.
_TRAILER_BYTES = 26


class ShardItem(NamedTuple):
    """One saved value, which is usually a `torch.save` zip of its own inside a shard."""

    offset: int
    length: int
    name: str
    is_tensor: bool
    is_transformed: bool


def verify_dcp(
    folder: str, names: Collection[str], read_pass: ReadPass, share: tuple[int, int]
) -> Iterator[CheckResult]:
    """Yield a result for each shard in `share`. Raises a `FormatFault` if the folder as a whole is damaged."""
    shards = _read_metadata(folder, names)
    if outside := [shard for shard in shards if not is_inside(shard)]:
        raise Corrupt(f"has metadata that names a path outside its folder: {listing(outside)}")
    sizes = (locations.entry(locations.join(folder, name)).size for name in filter(SHARD.fullmatch, names))
    if not shards and any(sizes):
        raise CannotJudge("has metadata that does not say where its items lie")
    rank, ranks = share
    for shard in sorted(shards)[rank::ranks]:
        path, items = locations.join(folder, shard), sorted(shards[shard])
        try:
            with open_source(path, read_pass) as source:
                yield _verify_shard(source, path, items)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            yield missing_file(folder, shard, _names(items))


def _read_metadata(folder: str, names: Collection[str]) -> dict[str, list[ShardItem]]:
    wanted = {METADATA_NAME}
    if METADATA_NAME not in names and any(map(METADATA.fullmatch, names)):
        # With `use_collectives=False`, each rank writes its own metadata.
        ranks = [match[1] for name in names if (match := SHARD.fullmatch(name) or METADATA.fullmatch(name))]
        wanted = {f"__{rank}.metadata" for rank in ("0", *ranks)}
    if absent := sorted(wanted.difference(names)):
        raise Incomplete(f"lacks {listing(absent)}, which is written last: the save did not finish")
    shards: dict[str, list[ShardItem]] = defaultdict(list)
    for name in sorted(wanted):
        with open_source(locations.join(folder, name)) as source:
            try:
                _collect_items(source, shards)
            except FormatFault as fault:
                raise type(fault)(f"has a {name} that {fault}") from None
    return shards


def _collect_items(source: Source, shards: dict[str, list[ShardItem]]) -> None:
    trailer = _TRAILER.fullmatch(source.read(max(0, source.size - _TRAILER_BYTES), _TRAILER_BYTES))
    if trailer and source.crc(0, source.size - _TRAILER_BYTES) != int(trailer[1], 16):
        raise Corrupt("fails its checksum")
    index: dict[str, Any] = {}

    def on_pairs(pairs: list[Any], parent: str | None) -> None:
        """An item is pickled as the attributes of a `MetadataIndex`, followed by those of a `_StorageInfo`."""
        nonlocal index
        fields = {key: value for key, value in zip(pairs[::2], pairs[1::2], strict=True) if isinstance(key, str)}
        if "fqn" in fields:
            index = fields
        elif "relative_path" in fields and index:
            shard, offset, length = fields["relative_path"], fields.get("offset"), fields.get("length")
            if not (type(shard) is str and type(offset) is int and type(length) is int and min(offset, length) >= 0):
                raise Corrupt("gives an item an invalid position")
            name = index["fqn"] if isinstance(index["fqn"], str) else f"{shard} at byte {offset}"
            is_transformed = fields.get("transform_descriptors") is not None
            shards[shard].append(ShardItem(offset, length, name, index.get("offset") is not None, is_transformed))

    read_pickle(source, on_pairs=on_pairs, max_opcodes=MAX_METADATA_OPCODES)


def _verify_shard(source: Source, path: str, items: list[ShardItem]) -> CheckResult:
    end = max(item.offset + item.length for item in items)
    if end > source.size:
        cut = [item for item in items if item.offset + item.length > source.size]
        return damaged(path, "dcp", Truncated(f"is cut short at byte {source.size:,} of {end:,}"), tensors=_names(cut))
    if sum(item.length for item in items) > source.size:
        return damaged(path, "dcp", Corrupt("has items that overlap, by its metadata"))
    first_tensor = next((item.offset for item in items if item.is_tensor), 0)
    in_safetensors = format_of(source.part(first_tensor, 1024), "") == "safetensors"
    verified: Verified = "contents"
    broken = []
    for item in items:
        unchecked = item.is_transformed or (item.is_tensor and in_safetensors)
        state = "structure" if unchecked else _verify_item(source.part(item.offset, item.length), item)
        if state is None:
            broken.append(item)
        elif state == "structure":
            verified = state
    if broken:
        fault = Corrupt(f"fails its checksum in {count(len(broken), 'item')}, from byte {broken[0].offset:,}")
        return damaged(path, "dcp", fault, verified="contents", tensors=_names(broken))
    return CheckResult(path, "dcp", "ok", verified, "is a whole shard")


def _verify_item(source: Source, item: ShardItem) -> Verified | None:
    if not item.is_tensor and format_of(source, "") != "torch-zip":  # A planner may store any bytes.
        return "structure" if not source.size or any(source.read(0, 1024)) else None
    archive = examine(source)
    if archive.fault or archive.kind is None:
        return None
    return "contents" if archive.has_checksums else "structure"


def _names(items: list[ShardItem]) -> list[str]:
    return list(dict.fromkeys(item.name for item in items))
