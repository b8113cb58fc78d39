"""Saving from many ranks, as a `torch.distributed.checkpoint` folder.

torch's planner decides which rank writes which item and builds `.metadata`. The files are written through `storage`.
torch assumes that an unsharded tensor is the same on every rank. Here that is checked, and a rank whose copy differs
saves its own.
"""

import ctypes
import dataclasses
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
from torchward.formats.zip.crc import crc32
from torchward.serialization.archive import Archive, ConcatenatedParts, RawBytes, host_address, pack
from torchward.serialization.saving import reported, store
from torchward.serialization.snapshot import Snapshot
from torchward.storage import locations


@dataclass(frozen=True)
class _Candidate:
    """An item that one rank could write. Only a tensor that is not sharded has a `crc`."""

    item: WriteItem
    path: KeyPath
    size: int
    crc: int | None


class ShardedSave:
    """One rank's part of a save. `parts` refer to the live tensors, so a later `write` needs a snapshot of them."""

    def __init__(self, data: dict[str, Any], optimizer_names: Mapping[KeyPath, str | list[str]], rank: int) -> None:
        leaves, self._paths = _flatten(data, optimizer_names, rank)
        # torch's planner treats anything but a tensor as opaque bytes.
        planned = {name: leaf if values.is_dense(leaf) else None for name, leaf in leaves.items()}
        self._items = create_default_local_save_plan(planned, rank == 0).items
        offsets = {each.index.fqn: each.index.offset for each in self._items if each.type == WriteItemType.SHARD}
        leaves[layout.rank_record_name(rank)][layout.HEADER]["offsets"] = offsets
        self._values = [_compact(leaves[item.index.fqn]) for item in self._items]
        leaves.clear()  # A reference cycle in `_flatten` would keep the gradients in memory until the next collection.
        self.parts = [pack(value) for value in self._values]
        self._sizes = [part.size for part in self.parts]
        self._unsharded = [index for index, item in enumerate(self._items) if item.type == WriteItemType.TENSOR]
        self._crcs = {i: _crc(self._values[i]) for i in self._unsharded if not isinstance(self.parts[i], Archive)}

    def write(self, path: str, ranks: RankGroup, snapshot: Snapshot | None = None) -> None:
        """Call this on every rank. The folder appears once every shard is durable, or all raise the same error."""
        with reported(path) if ranks.rank == 0 else nullcontext() as report:
            candidates = ranks.gather(ranks.on_all(lambda: self._list_candidates(snapshot)))
            with new_folder(path, ranks) as folder:
                shards = _shard_names(ranks.size, folder.taken)
                plan = ranks.on_all(lambda: _plan(candidates, shards) if candidates else None)
                share = ranks.scatter(plan[0] if plan else [])
                parts = [self.parts[index] if snapshot is None else snapshot.part(index) for index in share]
                shard = locations.join(folder.path, shards[ranks.rank])
                sizes = ranks.gather(ranks.on_all(lambda: store(shard, ConcatenatedParts(parts), asked_for=path)))
                index_size = ranks.on_first(lambda: folder.finish(_index(plan[1]), shards) if plan else 0)
            if report is not None:
                report.size = sum(sizes) + index_size

    def _list_candidates(self, snapshot: Snapshot | None) -> list[_Candidate]:
        crcs = dict(self._crcs)
        for index in set(self._unsharded) - crcs.keys():
            crcs[index] = _crc(self._values[index]) if snapshot is None else crc32(snapshot.storages(index)[0])
        return [
            _Candidate(item, self._paths[item.index.fqn], size, crcs.get(index))
            for index, (item, size) in enumerate(zip(self._items, self._sizes, strict=True))
        ]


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


def _crc(tensor: torch.Tensor) -> int:
    if not tensor.nbytes:
        return 0
    storage = tensor.untyped_storage().cpu()
    return crc32(memoryview((ctypes.c_char * tensor.nbytes).from_address(host_address(storage, tensor.nbytes))))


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
            if item.type == WriteItemType.TENSOR and _contents(candidate) != _contents(first):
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


def _contents(candidate: _Candidate) -> tuple[object, ...]:
    tensor = candidate.item.tensor_data
    return () if tensor is None else (tensor.size, tensor.properties.dtype, candidate.crc)


def _index(metadata: Metadata) -> RawBytes:
    return RawBytes(layout.with_checksum(pickle.dumps(metadata, protocol=4)))
