import torch
import torch.distributed as dist

import torchward
from tests.checkpoint.launching import results
from torchward.serialization import background

SIZE = 1 << 18


def replicated_but_for_one(folder):
    def values(rank):
        state = {f"weight{index}": torch.full((SIZE,), float(index)) for index in range(30)}
        state["weight7"][-1] += rank == 2
        return state | {"rank": rank} | ({"later stage": torch.ones(3)} if rank else {})

    with torchward.Checkpoints(folder) as checkpoints:
        checkpoints.save(1, values(dist.get_rank()))
        checkpoints.restore(state := dict.fromkeys(expected := values(dist.get_rank())))
    is_same = all(torch.equal(torch.as_tensor(state[key]), torch.as_tensor(expected[key])) for key in expected)
    return is_same, background._pool.largest / (30 * 4 * SIZE)


def test_each_rank_copies_only_its_share_and_a_copy_that_differs_is_still_saved(tmp_path):
    same, shares = zip(*results(3, replicated_but_for_one, tmp_path), strict=True)
    assert all(same)
    assert max(shares) < 0.4
