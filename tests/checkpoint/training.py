"""A small training job that draws on every source of randomness, for one process or many ranks.

As a script: `training.py FOLDER [JSON of train's options]`, also under torchrun.
"""

import hashlib
import json
import os
import random
import sys
import time
from collections import deque

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import torchward

SAMPLES, BATCH = 40, 4


def seed(number):
    random.seed(number)
    numpy.random.seed(number)
    torch.manual_seed(number)


def build(wrap=None, workers=0, width=16):
    rank = dist.get_rank() if dist.is_initialized() else 0
    seed(0)
    data = torch.utils.data.TensorDataset(torch.randn(SAMPLES, 8), torch.randn(SAMPLES, 1))
    model = nn.Sequential(nn.Linear(8, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 1))
    if wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    if wrap == "fsdp":
        from torch.distributed._composable.fsdp import fully_shard  # Its only name before torch 2.6.

        fully_shard(model)
    seed(1 + rank)
    order = {"sampler": StatefulDistributedSampler(data)} if dist.is_initialized() else {"shuffle": True}
    optim = torch.optim.AdamW(model.parameters(), lr=0.01)
    return {
        "model": model,
        "optim": optim,
        "scheduler": torch.optim.lr_scheduler.LambdaLR(optim, lambda step: numpy.cos(step / 1000)),
        "scaler": torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3),
        "loader": StatefulDataLoader(data, batch_size=BATCH, num_workers=workers, **order),
        "epoch": 0,
        "losses": deque(maxlen=3),
    }


def batches(state):
    while True:
        if hasattr(state["loader"].sampler, "set_epoch"):
            state["loader"].sampler.set_epoch(state["epoch"])
        yield from state["loader"]
        state["epoch"] += 1


def train_step(state, batch):
    inputs, targets = batch
    noise = random.random() + numpy.random.standard_normal() + sum(state["losses"]) / 100
    loss = nn.functional.mse_loss(state["model"](inputs + noise / 10), targets)
    state["optim"].zero_grad()
    if hasattr(state["model"], "unshard"):
        loss.backward()
        state["optim"].step()
    else:
        state["scaler"].scale(loss).backward()
        state["scaler"].step(state["optim"])
        state["scaler"].update()
    state["scheduler"].step()
    state["losses"].append(loss.item())


def digest(state):
    """Of the weights and the optimizer's moments, whole, however they are sharded."""
    parameters = list(state["model"].parameters())
    moments = [state["optim"].state[p][key] for p in parameters for key in ("exp_avg", "exp_avg_sq", "step")]
    whole = [tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor for tensor in parameters + moments]
    return hashlib.sha256(b"".join(tensor.detach().numpy().tobytes() for tensor in whole)).hexdigest()


def train(folder, total=12, every=3, *, during=None, stop_after=None, job=None, **options):
    """Returns the steps that it ran, and the digest. `during(step)` is called before each step takes its batch."""
    state = build(**job or {})
    stream, ran = batches(state), []
    with torchward.Checkpoints(folder, **options) as checkpoints:
        for step in checkpoints.steps(state, total, every):
            if during:
                during(step)
            if stop_after is not None and step > stop_after:
                break
            train_step(state, next(stream))
            ran.append(step)
    return ran, digest(state)


def _announce(step, pause_at):
    print(f"step {step}\n", end="", flush=True)
    if step == pause_at:
        while not os.path.exists(os.environ["GO_ON"]):
            time.sleep(0.05)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    options = json.loads(sys.argv[2]) if sys.argv[2:] else {}
    pause_at = options.pop("pause_at", None)
    ran, weights = train(sys.argv[1], during=lambda step: _announce(step, pause_at), **options)
    print(f"done {json.dumps([ran, weights])}\n", end="", flush=True)
