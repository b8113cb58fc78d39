"""Time Checkpoints against torch.distributed.checkpoint on two ranks: a whole save, and a background save's stall.

It also counts the memory of the ranks' snapshots, and the collectives of one save.

python benchmarks/resume_ranks.py [FOLDER]
"""

import ctypes
import itertools
import os
import shutil
import sys
import tempfile
import threading
import time
import warnings
from contextlib import contextmanager
from functools import partial

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from timing import print_ratios, race
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import torchward

RANKS, LAYERS, WIDTH = 2, 22, 1024  # With Adam's moments, 264 MiB in 176 tensors.
COLLECTIVES = {"all_reduce", "all_gather", "broadcast", "gather", "scatter", "barrier"}


def build(wrap):
    torch.manual_seed(0)
    model = wrap(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))))
    optim = torch.optim.AdamW(model.parameters())
    model(torch.ones(1, WIDTH)).sum().backward()
    optim.step()
    optim.zero_grad()
    return {"model": model, "optim": optim}


def compare(title, state, folder):
    steps = itertools.count(1)

    def for_dcp():
        return dict(zip(state, get_state_dict(state["model"], state["optim"]), strict=True))

    def contender(session, *, whole):
        """Time the slowest rank. `session` yields a function that starts a save, and waits for the save on exit."""

        def timed():
            with session(f"{folder}/{next(steps)}") as start:
                dist.barrier()
                started = time.perf_counter()
                start()
                stalled = time.perf_counter() - started
            seconds = torch.tensor(time.perf_counter() - started if whole else stalled)
            dist.all_reduce(seconds, dist.ReduceOp.MAX)
            if dist.get_rank() == 0:
                shutil.rmtree(folder)
            return seconds.item()

        return timed

    @contextmanager
    def plain(path):
        yield lambda: dcp.save(for_dcp(), checkpoint_id=path)

    @contextmanager
    def plain_async(path):
        started = []
        yield lambda: started.append(dcp.async_save(for_dcp(), checkpoint_id=path))
        started[0].result()

    @contextmanager
    def ours(path, background=True):
        with torchward.Checkpoints(path, background=background) as checkpoints:
            yield lambda: checkpoints.save(1, state)

    saves = {"dcp.save": plain, "Checkpoints": ours, "Checkpoints(background=False)": partial(ours, background=False)}
    stalls = {"dcp.async_save": plain_async, "Checkpoints": ours}
    for what, starts in (("until durable", saves), ("stall", stalls)):
        seconds = race({name: contender(start, whole=starts is saves) for name, start in starts.items()})
        if dist.get_rank() == 0:
            print_ratios(f"{title}, {what}", seconds, next(iter(starts)))


def count_costs(title, state, folder):
    """Each of torch's collectives on objects is two on tensors, and is counted so."""
    calls, is_done = [], False

    def note(frame, event, argument):
        if is_done:
            sys.setprofile(None)
        elif event == "call" and frame.f_globals is vars(dist.distributed_c10d) and frame.f_code.co_name in COLLECTIVES:
            calls.append(threading.current_thread() is threading.main_thread())

    threading.setprofile(note)  # It reaches only new threads, so this has to be the process's first save.
    before = resident_memory()
    with torchward.Checkpoints(folder) as checkpoints:
        checkpoints.save(1, state)
    dist.all_reduce(memory := torch.tensor(resident_memory() - before))
    with torchward.Checkpoints(folder) as checkpoints:
        checkpoints.restore(state)
        calls.clear()
        sys.setprofile(note)
        checkpoints.save(2, state)
        sys.setprofile(None)
    is_done = True
    if dist.get_rank() == 0:
        size = 3 * sum(parameter.nbytes for parameter in state["model"].parameters())
        print(f"{title}: the snapshots of {RANKS} ranks take {memory / size:.2f} of the state's size")
        print(f"{title}: a save makes {len(calls)} collectives, {sum(calls)} of them while training waits")
        shutil.rmtree(folder)


def resident_memory():
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def main(rank, folder):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    count_costs("DDP", state := build(nn.parallel.DistributedDataParallel), f"{folder}/saves")
    compare("DDP", state, f"{folder}/saves")
    compare("FSDP2", build(fully_shard), f"{folder}/saves")
    dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory(dir=os.path.abspath(sys.argv[1]) if sys.argv[1:] else None) as folder:
        torch.multiprocessing.spawn(main, (folder,), RANKS)
