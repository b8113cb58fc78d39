"""Saving from many ranks, as a `torch.distributed.checkpoint` folder.

torch's planner decides which rank writes which item and builds `.metadata`. The files are written through `storage`.
torch assumes that an unsharded tensor is the same on every rank. Here that is checked, and a rank whose copy differs
saves its own. What is the same on all ranks is shared out before the snapshot, so that only one of them copies it.
"""

import dataclasses
import heapq
import itertools
import pickle
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner, create_default_local_save_plan
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from torchward.checkpoint import internals, layout
from torchward.checkpoint.distributed.ranks import RankGroup
from torchward.checkpoint.distributed.shard_folder import new_folder
from torchward.checkpoint.state import values
from torchward.checkpoint.state.values import KeyPath
from torchward.serialization.archive import ConcatenatedParts, Contents, RawBytes, pack
from torchward.serialization.checksums import fingerprints
from torchward.serialization.saving import reported, store
from torchward.serialization.snapshot import Snapshot
from torchward.storage import locations


@dataclass(frozen=True)
class _Candidate:
    """An item that one rank could write. Two ranks' items of one name can stand for each other if `contents` match."""

    item: WriteItem
    path: KeyPath
    size: int
    contents: tuple[object, ...]


class ShardedSave:
    """One rank's part of a save. `parts` refer to the live tensors, so a later `write` needs a snapshot of them."""

    def __init__(self, data: dict[str, Any], optimizer_names: Mapping[KeyPath, str | list[str]], rank: int) -> None:
        leaves, paths = _flatten(data, optimizer_names, rank)
        # torch's planner treats anything but a tensor as opaque bytes.
        planned = {name: leaf if values.is_dense(leaf) else None for name, leaf in leaves.items()}
        items = create_default_local_save_plan(planned, rank == 0).items
        offsets = {each.index.fqn: each.index.offset for each in items if each.type == WriteItemType.SHARD}
        leaves[layout.rank_record_name(rank)][layout.HEADER]["offsets"] = offsets
        compact = {item.index.fqn: _compact(leaves[item.index.fqn]) for item in items}
        leaves.clear()  # A reference cycle in `_flatten` would keep the gradients in memory until the next collection.
        whole = [item.index.fqn for item in items if item.type == WriteItemType.TENSOR]
        hashes = dict(zip(whole, fingerprints([compact[name] for name in whole]), strict=True))
        self.parts = [pack(compact[item.index.fqn]) for item in items]
        self._candidates = [
            _Candidate(item, paths[item.index.fqn], part.size, _contents(item, hashes.get(item.index.fqn)))
            for item, part in zip(items, self.parts, strict=True)
        ]

    def keep_own_share(self, ranks: RankGroup) -> None:
        """Call this on every rank. Each item that all ranks have in common then stays in the `parts` of only one."""
        own = {each.item.index.fqn: each.contents for each in self._candidates}
        first = ranks.on_first(lambda: [(each.item.index.fqn, each.size, each.contents) for each in self._candidates])
        differs = ranks.max(*(own.get(name) != contents for name, _, contents in first))
        same = itertools.compress(first, (not flag for flag in differs))
        common = {name: size if contents else 0 for name, size, contents in same}
        writers = _share_out(common, ranks.size)
        kept = [writers.get(each.item.index.fqn, ranks.rank) == ranks.rank for each in self._candidates]
        self.parts = list(itertools.compress(self.parts, kept))
        self._candidates = list(itertools.compress(self._candidates, kept))

    def write(self, path: str, ranks: RankGroup, snapshot: Snapshot | None = None) -> None:
        """Call this on every rank. The folder appears once every shard is durable, or all raise the same error."""
        with reported(path) if ranks.rank == 0 else nullcontext() as report:
            candidates = ranks.gather(self._candidates)
            with new_folder(path, ranks) as folder:
                shards = _shard_names(ranks.size, folder.taken)
                plan = ranks.on_all(lambda: _plan(candidates, shards) if candidates else None)
                share = ranks.scatter(plan[0] if plan else [])
                shard = locations.join(folder.path, shards[ranks.rank])
                ranks.on_all(lambda: store(shard, self._shard(share, snapshot), asked_for=path))
                index_size = ranks.on_all(lambda: folder.finish(_index(plan[1]), shards) if plan else 0)
            if report is not None and plan:
                report.size = index_size + sum(each.length for each in plan[1].storage_data.values())

    def _shard(self, share: list[int], snapshot: Snapshot | None) -> Contents:
        if snapshot is not None and share == list(range(len(self.parts))):
            return snapshot  # It is written without another copy.
        return ConcatenatedParts([self.parts[index] if snapshot is None else snapshot.part(index) for index in share])


def _flatten(
    data: dict[str, Any], optimizer_names: Mapping[KeyPath, str | list[str]], rank: int
) -> tuple[dict[str, Any], dict[str, KeyPath]]:
    """Return the items to save and their paths, under the names that `dcp.save` and `get_state_dict` would give them.

    The last item is this rank's record: all of `data`, but without the tensors that are items of their own.
    """
    leaves: dict[str, Any] = {}
    paths: dict[str, KeyPath] = {}
    tensors: list[tuple[KeyPath, str]] = []

    def label(container: Any, path: KeyPath, key: Any) -> Any:
        if not isinstance(container, dict):
            return key
        name = optimizer_names.get((*path, key))
        return name if isinstance(name, str) else str(key)

    def visit(value: Any, path: KeyPath, shown: KeyPath) -> Any:
        if not _is_leaf(value):
            return values.rebuild(value, lambda key, item: visit(item, (*path, key), (*shown, label(value, path, key))))
        name = ".".join(map(str, shown))
        if name in leaves:
            raise ValueError(f"{values.describe(path)} and another value would both be saved as {name!r}. Rename one.")
        group = optimizer_names.get(path)
        leaves[name], paths[name] = group if isinstance(group, list) else value, shown
        if not values.is_dense(value):
            return value
        tensors.append((path, name))
        return None

    record = {key: visit(value, (key,), (key,)) for key, value in data.items() if key != layout.HEADER}
    header = record[layout.HEADER] = {**data[layout.HEADER], "tensors": tensors}
    header["gradients"] = visit(header.get("gradients", {}), layout.GRADIENTS, layout.GRADIENTS)
    name = layout.rank_record_name(rank)
    leaves[name], paths[name] = record, tuple(name.split(".", 1))
    return leaves, paths


def _is_leaf(value: Any) -> bool:
    """Follow torch's rule, which flattens every dict, and each list that holds a dict or a tensor."""
    if isinstance(value, list):
        return all(_is_leaf(item) and not isinstance(item, torch.Tensor) for item in value)
    if type(value) is tuple:
        return not any(map(values.is_sharded, value))
    return not isinstance(value, dict)


def _compact(value: Any) -> Any:
    """Return this rank's part of a tensor, with a storage that holds nothing else."""
    if not values.is_dense(value):
        return value
    tensor = values.local_part(value)
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _contents(item: WriteItem, fingerprint: int | None) -> tuple[object, ...]:
    """A value that is no tensor has none: the folder holds rank 0's, and each rank's record holds its own."""
    if (tensor := item.tensor_data) is None:
        return ()
    return tuple(tensor.size), tuple(tensor.chunk.offsets), tensor.properties.dtype, fingerprint


def _share_out(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """Return a rank for each name, so that the ranks get about equal numbers of bytes. Rank 0 gets those of size 0."""
    loads, writers = [(0, rank) for rank in range(ranks)], dict.fromkeys(sizes, 0)
    for name in sorted(filter(sizes.__getitem__, sizes), key=sizes.__getitem__, reverse=True):
        load, writers[name] = loads[0]
        heapq.heapreplace(loads, (load + sizes[name], writers[name]))
    return writers


def _shard_names(ranks: int, taken: frozenset[str]) -> list[str]:
    """Return a file name for each rank, avoiding those of a checkpoint that is being replaced in place."""
    generation = next(n for n in itertools.count() if not any(name.endswith(f"_{n}.distcp") for name in taken))
    return [f"__{rank}_{generation}.distcp" for rank in range(ranks)]


def _plan(candidates: list[list[_Candidate]], shards: list[str]) -> tuple[list[list[int]], Metadata]:
    """Return the parts that each rank writes, in order, and the folder's metadata."""
    first_by_name: dict[str, _Candidate] = {}
    paths: dict[str, KeyPath] = {}
    plans, numbers = [], []
    for rank, of_rank in enumerate(candidates):
        items: dict[int, WriteItem] = {}
        for number, candidate in enumerate(of_rank):
            item, name = candidate.item, candidate.item.index.fqn
            first = first_by_name.setdefault(name, candidate)
            paths.setdefault(name, candidate.path)
            if item.type == WriteItemType.BYTE_IO and first is not candidate:
                continue  # It is in the rank's record too.
            if item.type == WriteItemType.TENSOR and candidate.contents != first.contents:
                name = layout.rank_tensor_name(name, rank)
                paths[name] = tuple(name.split(".", 1))
                item = dataclasses.replace(item, index=MetadataIndex(name, item.index.offset))
            items[number] = item
        plans.append(SavePlan(list(items.values())))
        numbers.append({item.index.fqn: number for number, item in items.items()})
    plans, metadata = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
    metadata.planner_data, metadata.storage_data, metadata.version = paths, {}, internals.dcp_version()
    shares = [[numbers[rank][item.index.fqn] for item in plan.items] for rank, plan in enumerate(plans)]
    for plan, share, of_rank, shard in zip(plans, shares, candidates, shards, strict=True):
        offset = 0
        for item, number in zip(plan.items, share, strict=True):
            metadata.storage_data[item.index] = internals.dcp_storage_info(shard, offset, of_rank[number].size)
            offset += of_rank[number].size
    return shares, metadata


def _index(metadata: Metadata) -> RawBytes:
    return RawBytes(layout.with_checksum(pickle.dumps(metadata, protocol=4)))
