"""Tensor parallelism's `DTensor`s. Unlike FSDP2, they run on the CPU in every supported torch."""

import torch
import torch.distributed as dist

import torchward
from tests.checkpoint.launching import results


def add_up(folder, total):
    from torch.distributed._tensor import Shard, distribute_tensor, init_device_mesh  # Public since torch 2.5.

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    state = {"weight": distribute_tensor(torch.arange(6.0), mesh, [Shard(0)])}
    with torchward.Checkpoints(folder) as checkpoints:
        for step in checkpoints.steps(state, total):
            state["weight"].add_(step)
    return state["weight"].to_local().tolist()


def test_a_dtensor_from_one_process_is_sharded_on_two_ranks_and_resharded_on_three(tmp_path):
    torchward.Checkpoints(tmp_path).save(1, {"weight": torch.arange(6.0) + 100})
    assert results(2, add_up, tmp_path, 2) == [[102, 103, 104], [105, 106, 107]]
    assert results(3, add_up, tmp_path, 3) == [[105, 106], [107, 108], [109, 110]]
