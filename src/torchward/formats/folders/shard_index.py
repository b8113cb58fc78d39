"""Check a sharded model against its index, `model.safetensors.index.json`, which says where each tensor is."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress

from torchward.formats.damage import damaged, missing_file
from torchward.formats.errors import CannotJudge, Corrupt, FormatFault, Incomplete
from torchward.formats.files import safetensors
from torchward.formats.folders.layouts import INDEX, is_part_of_model
from torchward.formats.json_files import is_inside, read_json
from torchward.formats.result import CheckResult, listing
from torchward.formats.source import open_source
from torchward.storage import locations


def read_indexes(folder: str, names: Collection[str]) -> dict[str, list[str]]:
    """Return the names of the tensors in each shard. Raises a `FormatFault` if an index is damaged."""
    shards: dict[str, list[str]] = {}
    has_weights = any(is_part_of_model(name) and "training_args" not in name for name in names)
    for name in sorted(filter(INDEX.fullmatch, names)):
        try:
            own = _read_index(locations.join(folder, name))
        except FormatFault as fault:
            raise type(fault)(f"has a {name} that {fault}") from None
        # A download of one kind of weights often brings the other kind's index along.
        if any(shard in names for shard in own) or not has_weights:
            shards |= own
    return shards


def missing_tensors(folder: str, shards: dict[str, list[str]]) -> Iterator[CheckResult]:
    """Yield a result for each shard that is missing, or lacks a tensor that the index puts in it."""
    for shard, tensors in sorted(shards.items()):
        path = locations.join(folder, shard)
        try:
            entry = locations.entry(path)
        except (FileNotFoundError, NotADirectoryError):
            yield missing_file(folder, shard, tensors)
            continue
        if shard.endswith(".safetensors") and entry.size and not entry.is_folder:
            # The shard's own check reports these errors.
            with open_source(path) as source, suppress(FormatFault, CannotJudge):
                present = set(safetensors.examine(source).names)
                if absent := [tensor for tensor in tensors if tensor not in present]:
                    yield damaged(path, "safetensors", Incomplete("lacks tensors that the index names"), tensors=absent)


def _read_index(path: str) -> dict[str, list[str]]:
    with open_source(path) as source:
        index = read_json(source)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise Corrupt("has no valid weight_map")
    shards = defaultdict(list)
    for tensor, shard in weight_map.items():
        shards[shard].append(tensor)
    if outside := [shard for shard in shards if not is_inside(shard)]:
        raise Corrupt(f"names a path outside its folder: {listing(outside)}")
    return shards
