"""Reading a folder that `shard_saving` wrote, on any number of ranks. torch's planner decides what each rank reads."""

import dataclasses
import io
import pathlib
import pickle
from contextlib import ExitStack
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata

from torchward.checkpoint import internals, layout
from torchward.checkpoint.distributed import resharding
from torchward.checkpoint.state import values
from torchward.findings import printable
from torchward.serialization.loading import load
from torchward.storage import locations


class _MetadataUnpickler(pickle.Unpickler):
    """Loads `.metadata` with only the classes that torch stores there, so that the file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in internals.DCP_PRIVATE_GLOBALS:
            return super().find_class(module, name)
        if module.partition(".")[0] == "pathlib" and name.endswith("Path"):  # `dcp.save` records its folder.
            return pathlib.PurePath
        found = vars(torch).get(name) if module == "torch" else None
        if found is torch.Size or isinstance(found, torch.dtype):
            return found
        found = vars(metadata).get(name) if module == metadata.__name__ else None
        if dataclasses.is_dataclass(found) and found.__module__ == module:
            return found
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, which does not belong there and could run code")


class ShardedCheckpoint(ExitStack):
    """An open checkpoint folder. Raises `ValueError` if its `.metadata` holds anything but torch's metadata."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._path = path
        self._shards: dict[str, BinaryIO] = {}
        with locations.open_read(metadata_path := locations.join(path, layout.METADATA_FILE)) as file:
            pickled = io.BytesIO(file.read())
        try:
            self._metadata: Metadata = _MetadataUnpickler(pickled).load()
            if not isinstance(self._metadata, Metadata):
                raise pickle.UnpicklingError("it is not the metadata of a checkpoint")
        except (pickle.UnpicklingError, AttributeError, EOFError, LookupError, TypeError) as error:
            raise ValueError(printable(f"{metadata_path} was not loaded: {error}.")) from None

    def read_record(self, rank: int) -> dict[str, Any]:
        """Return a rank's state without its tensors. A rank that the saving job did not have gets rank 0's."""
        items = self._metadata.state_dict_metadata
        if layout.rank_record_name(0) not in items:
            raise ValueError(
                f"{self._path} was not saved by torchward.Checkpoints. Give Checkpoints another folder, and as "
                "start_from a function that loads this one with torch.distributed.checkpoint."
            )
        name = layout.rank_record_name(rank if layout.rank_record_name(rank) in items else 0)
        record: dict[str, Any] = self._read(MetadataIndex(name))
        layout.require_known_header(record.get(layout.HEADER), self._path)
        return record

    def read_state(self, rank: int, sharded: resharding.ShardedTensors | None) -> dict[str, Any]:
        """Return a rank's state with its tensors. Of a tensor that the job shards, only this rank's part is read."""
        record, items = self.read_record(rank), self._metadata.state_dict_metadata
        by_name, by_path = {}, {}
        for path, name in record[layout.HEADER]["tensors"]:
            name = own if (own := layout.rank_tensor_name(name, rank)) in items else name
            item = items[name]
            assert isinstance(item, TensorStorageMetadata)
            if sharded is None and (offset := record[layout.HEADER].get("offsets", {}).get(name)) is not None:
                by_path[path] = self._read(MetadataIndex(name, offset))
                continue
            empty = resharding.empty_tensor(path, item.size, item.properties.dtype, sharded or {})
            by_name[name] = by_path[path] = empty
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(by_name, self._metadata)
        for request in sorted(planner.create_local_plan().items, key=lambda item: self._locate(item.storage_index)):
            part = self._read(request.storage_index)
            for dimension, (start, length) in enumerate(zip(request.storage_offsets, request.lengths, strict=True)):
                part = part.narrow(dimension, start, length)
            with torch.no_grad():
                planner.resolve_tensor(request).copy_(part)
        filled: dict[str, Any] = values.transform(record, by_path.get)
        return filled

    def _locate(self, index: MetadataIndex) -> tuple[str, int, int]:
        location = self._metadata.storage_data[index]
        return location.relative_path, location.offset, location.length

    def _read(self, index: MetadataIndex) -> Any:
        shard, offset, length = self._locate(index)
        path = locations.join(self._path, shard)
        if shard not in self._shards:
            self._shards[shard] = self.enter_context(locations.open_read(path))
        self._shards[shard].seek(offset)
        item = io.BytesIO(self._shards[shard].read(length))
        item.name = path
        return load(item, map_location="cpu", weights_only=True, mmap=False)
