"""Saving from many ranks, as a `torch.distributed.checkpoint` folder.

torch's planner says who writes what and makes the index, and the files go through `storage`. torch takes a tensor
that is not sharded to be the same on every rank; here that is checked, and a rank whose copy differs saves its own.
"""

import ctypes
import dataclasses
import errno
import itertools
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner, create_default_local_save_plan
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType

from torchward.checkpoint import internals, names
from torchward.checkpoint.distributed.ranks import Ranks
from torchward.checkpoint.state import values
from torchward.checkpoint.state.capture import State, live_objects, parameter_names, parameters_of
from torchward.checkpoint.state.values import Path
from torchward.findings import SaveError
from torchward.formats.zip.crc import crc32
from torchward.serialization.archive import Archive, Joined, Raw, host_address, pack
from torchward.serialization.saving import reported, store
from torchward.serialization.snapshot import Snapshot
from torchward.storage import folders, locations
from torchward.storage.failure import save_error

_NOT_SHARED = "The ranks do not see the same folder. Save to a shared file system, or to object storage"


@dataclass(frozen=True)
class _Offer:
    """An item that one rank could write. Only a tensor that is not sharded has a `crc`."""

    item: WriteItem
    path: Path
    size: int
    crc: int | None


class ShardedSave:
    """One rank's part of a save. `parts` refer to the live tensors, so `write` takes a snapshot of them or runs now."""

    def __init__(self, state: State, data: dict[str, Any], rank: int) -> None:
        leaves, self._paths = _flatten(state, data, rank)
        # Anything but a tensor is a blob to torch's planner.
        planned = {name: leaf if _is_dense(leaf) else None for name, leaf in leaves.items()}
        self._items = create_default_local_save_plan(planned, rank == 0).items
        self._values = [_local(leaves[item.index.fqn]) for item in self._items]
        self.parts = [pack(value) for value in self._values]
        self._sizes = [part.size for part in self.parts]
        self._compared = [index for index, item in enumerate(self._items) if item.type == WriteItemType.TENSOR]
        self._crcs = {i: _crc(self._values[i]) for i in self._compared if not isinstance(self.parts[i], Archive)}

    def write(self, path: str, ranks: Ranks, snapshot: Snapshot | None = None) -> None:
        """Call on every rank. The folder appears once every shard is durable; else all raise the same error."""
        with reported(path) if ranks.rank == 0 else nullcontext() as report:
            offers = ranks.gather(ranks.each(lambda: self._offers(snapshot)))
            staging = ranks.first(lambda: _stage(path))
            try:
                shards = _shard_names(ranks.size, staging.taken)
                plan = ranks.each(lambda: _plan(offers, shards) if offers else None)
                share = ranks.scatter(plan[0] if plan else [])
                ranks.each(lambda: self._write_shard(staging, shards[ranks.rank], share, snapshot))
                size = ranks.first(lambda: _publish(staging, plan[1], shards) if plan else 0)
            except BaseException:
                if ranks.rank == 0:
                    folders.discard(staging)
                raise
            if report is not None:
                report.size = size

    def _offers(self, snapshot: Snapshot | None) -> list[_Offer]:
        crcs = dict(self._crcs)
        for index in set(self._compared) - crcs.keys():
            crcs[index] = _crc(self._values[index]) if snapshot is None else crc32(snapshot.storages(index)[0])
        return [
            _Offer(item, self._paths[item.index.fqn], size, crcs.get(index))
            for index, (item, size) in enumerate(zip(self._items, self._sizes, strict=True))
        ]

    def _write_shard(self, staging: folders.Staging, name: str, share: list[int], snapshot: Snapshot | None) -> None:
        if not locations.is_url(staging.folder) and not os.path.isdir(staging.folder):
            raise SaveError(errno.ENOENT, _NOT_SHARED, staging.path)
        parts = [self.parts[index] if snapshot is None else snapshot.part(index) for index in share]
        store(locations.join(staging.folder, name), Joined(parts), asked_for=staging.path)


def _flatten(state: State, data: dict[str, Any], rank: int) -> tuple[dict[str, Any], dict[str, Path]]:
    """Each item to save and its path, under the name that `dcp.save` and `get_state_dict` would give it.

    The last is this rank's record: all of `data`, but with each tensor that is an item of its own left out.
    """
    keys, groups = _optimizer_names(state)
    leaves: dict[str, Any] = {}
    paths: dict[str, Path] = {}
    tensors: list[tuple[Path, str]] = []

    def label(container: Any, path: Path, key: Any) -> Any:
        return keys.get((*path, key), str(key)) if isinstance(container, dict) else key

    def visit(value: Any, path: Path, shown: Path) -> Any:
        if not _is_leaf(value):
            return values.rebuild(value, lambda key, item: visit(item, (*path, key), (*shown, label(value, path, key))))
        name = ".".join(map(str, shown))
        if name in leaves:
            raise ValueError(f"{values.name_of(path)} and another value would both be saved as {name!r}. Rename one.")
        leaves[name], paths[name] = groups.get(path, value), shown
        if not _is_dense(value):
            return value
        tensors.append((path, name))
        return None

    record = {key: visit(value, (key,), (key,)) for key, value in data.items() if key != names.KEY}
    record[names.KEY] = {**data[names.KEY], "tensors": tensors}
    name = names.record_of(rank)
    leaves[name], paths[name] = record, tuple(name.split(".", 1))
    return leaves, paths


def _optimizer_names(state: State) -> tuple[dict[Path, str], dict[Path, list[str]]]:
    """By path, the names for the numbers by which an optimizer knows its parameters: as keys, and in its groups."""
    live = list(live_objects(state))
    known: dict[int, str] = {}
    for _, module in live:
        if isinstance(module, torch.nn.Module):
            known = parameter_names(module) | known
    keys: dict[Path, str] = {}
    groups: dict[Path, list[str]] = {}
    for path, optimizer in live:
        if isinstance(optimizer, torch.optim.Optimizer):
            found = [known.get(id(parameter), "") for parameter in parameters_of(optimizer)]
            if all(found) and len(set(found)) == len(found):
                keys |= {(*path, "state", index): name for index, name in enumerate(found)}
                for index, group in enumerate(optimizer.param_groups):
                    groups[(*path, "param_groups", index, "params")] = [known[id(each)] for each in group["params"]]
    return keys, groups


def _is_leaf(value: Any) -> bool:
    """torch's rule, which goes into every dict and into a list that holds a dict or a tensor."""
    if isinstance(value, list):
        return all(_is_leaf(item) and not isinstance(item, torch.Tensor) for item in value)
    if type(value) is tuple:
        return not any(map(values.is_sharded, value))
    return not isinstance(value, dict)


def _is_dense(value: Any) -> bool:
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return value.layout is torch.strided and not (value.is_quantized or value.is_nested or value.is_meta)
    return values.is_sharded(value)


def _local(value: Any) -> Any:
    """This rank's part of a tensor, with a storage that holds nothing else."""
    if not _is_dense(value):
        return value
    tensor = (value.to_local() if values.is_sharded(value) else value).detach()
    if tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _crc(tensor: torch.Tensor) -> int:
    if not tensor.nbytes:
        return 0
    storage = tensor.untyped_storage().cpu()
    return crc32(memoryview((ctypes.c_char * tensor.nbytes).from_address(host_address(storage, tensor.nbytes))))


def _shard_names(ranks: int, taken: frozenset[str]) -> list[str]:
    generation = next(n for n in itertools.count() if not any(name.endswith(f"_{n}.distcp") for name in taken))
    return [f"__{rank}_{generation}.distcp" for rank in range(ranks)]


def _plan(offers: list[list[_Offer]], shards: list[str]) -> tuple[list[list[int]], Metadata]:
    """Which of its parts each rank writes, in order, and the index of the folder that they will make."""
    firsts: dict[str, _Offer] = {}
    paths: dict[str, Path] = {}
    plans, numbers = [], []
    for rank, offered in enumerate(offers):
        items: dict[int, WriteItem] = {}
        for number, offer in enumerate(offered):
            item, name = offer.item, offer.item.index.fqn
            first = firsts.setdefault(name, offer)
            paths.setdefault(name, offer.path)
            if item.type == WriteItemType.BYTE_IO and first is not offer:
                continue  # It is in the rank's record too.
            if item.type == WriteItemType.TENSOR and _contents(offer) != _contents(first):
                name = names.own_copy_of(name, rank)
                paths[name] = tuple(name.split(".", 1))
                item = dataclasses.replace(item, index=MetadataIndex(name, item.index.offset))
            items[number] = item
        plans.append(SavePlan(list(items.values())))
        numbers.append({item.index.fqn: number for number, item in items.items()})
    plans, metadata = DefaultSavePlanner(flatten_state_dict=False).create_global_plan(plans)
    metadata.planner_data, metadata.storage_data, metadata.version = paths, {}, internals.dcp_version()
    shares = [[numbers[rank][item.index.fqn] for item in plan.items] for rank, plan in enumerate(plans)]
    for plan, share, offered, shard in zip(plans, shares, offers, shards, strict=True):
        offset = 0
        for item, number in zip(plan.items, share, strict=True):
            metadata.storage_data[item.index] = internals.dcp_place(shard, offset, offered[number].size)
            offset += offered[number].size
    return shares, metadata


def _contents(offer: _Offer) -> tuple[object, ...]:
    tensor = offer.item.tensor_data
    return () if tensor is None else (tensor.size, tensor.properties.dtype, offer.crc)


@contextmanager
def _failing_as(path: str) -> Iterator[None]:
    try:
        yield
    except SaveError:
        raise
    except OSError as error:
        raise save_error(error, path, rank=0) from None


def _stage(path: str) -> folders.Staging:
    with _failing_as(path):
        return folders.stage(path)


def _publish(staging: folders.Staging, metadata: Metadata, shards: list[str]) -> int:
    with _failing_as(staging.path):
        sizes = {entry.name: entry.size for entry in locations.entries(staging.folder)}
        if not sizes.keys() >= set(shards):
            raise SaveError(errno.ENOENT, _NOT_SHARED, staging.path)
        index = Raw(names.with_trailer(pickle.dumps(metadata, protocol=4)))
        store(locations.join(staging.folder, names.INDEX), index, asked_for=staging.path)
        folders.publish(staging, [*shards, names.INDEX])
    return index.size + sum(sizes[shard] for shard in shards)
