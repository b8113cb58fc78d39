"""Other libraries' ways to save and load a flat dict of tensors. Each takes part only if it is installed.

pip install safetensors tensorizer moonclip
"""

import os
from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp


class Peer(NamedTuple):
    """`save` returns once the file is durable. `start` returns a function that waits for a background save."""

    save: Callable
    load: Callable
    start: Callable | None = None


def fsync(path):
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.close(fd)


def save_safetensors(state, path):
    from safetensors.torch import save_file

    save_file(state, path)
    fsync(path)


def load_safetensors(path):
    """Without the copy, the tensors would only be mapped."""
    from safetensors.torch import load_file

    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def save_tensorizer(state, path):
    from tensorizer import TensorSerializer

    serializer = TensorSerializer(str(path))
    serializer.write_state_dict(state)
    serializer.close()
    fsync(path)


def load_tensorizer(path):
    from tensorizer import TensorDeserializer

    with TensorDeserializer(str(path), device="cpu", verify_hash=True) as tensors:
        return dict(tensors)


def start_moonclip(state, path):
    from moonclip import CheckpointManager

    manager = CheckpointManager(str(path))
    manager.save(1, extra={"state": state})
    return manager.flush


def save_moonclip(state, path):
    start_moonclip(state, path)()


def load_moonclip(path):
    from moonclip import CheckpointManager

    return CheckpointManager(str(path)).load_latest()[1]


def start_dcp(state, path):
    return dcp.async_save(state, checkpoint_id=path, no_dist=True).result


def save_dcp(state, path):
    dcp.save(state, checkpoint_id=path, no_dist=True)


def load_dcp(path):
    items = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    state = {name: torch.empty(item.size, dtype=item.properties.dtype) for name, item in items.items()}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


ALL = {
    "safetensors": Peer(save_safetensors, load_safetensors),
    "tensorizer": Peer(save_tensorizer, load_tensorizer),
    "moonclip": Peer(save_moonclip, load_moonclip, start_moonclip),
    "dcp": Peer(save_dcp, load_dcp, start_dcp),
}
INSTALLED = [name for name in ALL if name == "dcp" or find_spec(name)]
MODULES = {"safetensors": "safetensors.torch", "dcp": "torch.distributed.checkpoint"}
