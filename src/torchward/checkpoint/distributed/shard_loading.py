"""Reading a folder that `shard_saving` wrote, on any number of ranks. torch's planner says who reads what."""

import io
import pickle
from contextlib import ExitStack
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from torchward.checkpoint import names
from torchward.checkpoint.distributed import placing
from torchward.checkpoint.state import values
from torchward.checkpoint.state.values import Path
from torchward.serialization.loading import load
from torchward.storage import locations


class ShardedCheckpoint(ExitStack):
    """An open folder. Verify it first: its index is a pickle, as in any `torch.distributed.checkpoint` folder."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._shards: dict[str, BinaryIO] = {}
        with locations.open_read(locations.join(path, names.INDEX)) as file:
            self._metadata: Metadata = pickle.load(file)

    def record(self, rank: int) -> dict[str, Any]:
        """A rank's state without its tensors; rank 0's, for a rank that the saving job did not have."""
        saved = self._metadata.state_dict_metadata
        if names.record_of(0) not in saved:
            raise ValueError(
                f"{self._path} was not saved by torchward.Checkpoints. Load it with torch.distributed.checkpoint, and "
                "give Checkpoints another folder."
            )
        name = names.record_of(rank if names.record_of(rank) in saved else 0)
        record: dict[str, Any] = self._read(MetadataIndex(name))
        names.require_known_version(record.get(names.KEY), self._path)
        return record

    def fill(self, record: dict[str, Any], rank: int, templates: dict[Path, Any]) -> dict[str, Any]:
        """`record` with its tensors. Of those that the job shards, this rank reads only its own part."""
        saved = self._metadata.state_dict_metadata
        by_name, by_path = {}, {}
        for path, name in record[names.KEY]["tensors"]:
            name = own if (own := names.own_copy_of(name, rank)) in saved else name
            tensor = saved[name]
            assert isinstance(tensor, TensorStorageMetadata)
            by_name[name] = by_path[path] = placing.empty(path, tensor.size, tensor.properties.dtype, templates)
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(by_name, self._metadata)
        for request in sorted(planner.create_local_plan().items, key=lambda item: self._place(item.storage_index)):
            part = self._read(request.storage_index)
            for dimension, (start, length) in enumerate(zip(request.storage_offsets, request.lengths, strict=True)):
                part = part.narrow(dimension, start, length)
            with torch.no_grad():
                planner.resolve_tensor(request).copy_(part)
        filled: dict[str, Any] = values.transform(record, by_path.get)
        return filled

    def _place(self, index: MetadataIndex) -> tuple[str, int, int]:
        place = self._metadata.storage_data[index]
        return place.relative_path, place.offset, place.length

    def _read(self, index: MetadataIndex) -> Any:
        shard, offset, length = self._place(index)
        path = locations.join(self._path, shard)
        if shard not in self._shards:
            self._shards[shard] = self.enter_context(locations.open_read(path))
        self._shards[shard].seek(offset)
        item = io.BytesIO(self._shards[shard].read(length))
        item.name = path
        return load(item, map_location="cpu", weights_only=True, mmap=False)
