"""save, load and background saves beside torch, a raw write, and the peers that are installed.

python benchmarks/saving.py [--folder DIR] [--rounds N] [--peers NAME,...] [--peer-rounds N] [PART...]
"""

import argparse
import ctypes
import gc
import importlib
import itertools
import json
import mmap
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import peers
import torch
from peers import fsync
from timing import print_ratios, race

import torchward

MIB = 1 << 20
LAYERS, WIDTH = 85, 1024  # With Adam's moments, 1 GiB in 680 tensors.

# `--resume` works between the steps of a loop: it takes a snapshot, and three steps later the digests of its proof.
RESUMED_JOB = """
import json, os, sys, time, torch
layers, width, snapshots, device = json.loads(sys.argv[1])
model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers))).to(device)
optimizer = torch.optim.Adam(model.parameters(), fused=True)
ended, gaps = time.perf_counter(), []
while snapshots:
    assert len(gaps) < 10_000, "no snapshots are taken"
    gaps.append(time.perf_counter() - ended)
    if os.path.exists(f"state/resume-{len(gaps) - 4:08}.json"):
        print(json.dumps([gaps[-4], gaps[-1]]))
        snapshots -= 1
    model(torch.ones(1, width, device=device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    model[-1].bias[0].item()  # Waits for a GPU.
    ended = time.perf_counter()
"""


def large(size=1024 * MIB, device="cpu"):
    block = torch.randn(1024 * MIB // 300 // 4, device=device)
    return {f"layers.{i}.weight": block + i for i in range(round(size / block.nbytes))}


def small():
    return {f"layers.{i}.weight": torch.randn(944) for i in range(20_000)}


def raw_write(path, size):
    """The disk's limit: direct writes of one buffer from three threads, with no copy, checksum or rename."""
    buffer = mmap.mmap(-1, 8 * MIB, flags=mmap.MAP_PRIVATE)
    buffer.madvise(mmap.MADV_HUGEPAGE)
    buffer.write(os.urandom(MIB) * 8)
    started = time.perf_counter()
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(fd, 0, size)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda offset: os.pwrite(fd, buffer, offset), range(0, size, len(buffer))))
    os.fsync(fd)
    os.close(fd)
    return time.perf_counter() - started


def afresh(folder, save):
    """A contender that times `save(path)` to a new name, and leaves no file or unwritten page for the next.

    `save` may return its own measure, or a future or a function with which to wait for a background save.
    """

    def contender():
        place = Path(tempfile.mkdtemp(dir=folder))
        started = time.perf_counter()
        result = save(place / "model.pt")
        seconds = result if isinstance(result, float) else time.perf_counter() - started
        if isinstance(result, Future):
            result.result()
        elif callable(result):
            result()
        shutil.rmtree(place)
        fsync(folder)
        return seconds

    return contender


def in_new_process(function, *arguments):
    """A second load in one process reuses the first one's memory, and may be twice as fast."""

    def contender():
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            return pool.apply(function, arguments)

    return contender


def race_peers(options, contender_for):
    """Time each peer for which `contender_for` returns a contender. tensorizer, for one, refuses 20,000 tensors."""
    seconds = {}
    for name, peer in options.peers.items():
        try:
            if contender := contender_for(peer):
                seconds |= race({name: contender}, options.peer_rounds)
        except Exception as error:
            print(f"{name} fails at what follows: {error!r}")
    return seconds


def size_of(state):
    return sum(tensor.nbytes for tensor in state.values())


def extra_memory(action):
    """How far `action` raises the resident size, once the allocator has given back what it can."""

    def status(key):
        return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) << 10

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def saves(title, make, options):
    state, folder = make(), options.folder
    contenders = {
        "torch.save + fsync": lambda path: (torch.save(state, path), fsync(path)),
        "raw write": lambda path: raw_write(path, size_of(state)),
        "torchward.save": partial(torchward.save, state),
    }
    memory = extra_memory(afresh(folder, contenders["torchward.save"]))
    seconds = race({name: afresh(folder, save) for name, save in contenders.items()}, options.rounds)
    seconds |= race_peers(options, lambda peer: afresh(folder, partial(peer.save, state)))
    print_ratios(f"{title}: a durable save", seconds, "torch.save + fsync")
    print(f"  torchward.save / raw write: {seconds['torchward.save'] / seconds['raw write']:.2f}")
    print(f"  extra memory of torchward.save: {memory / MIB:.0f} MiB")


def time_load(load, path, guarded=False):
    warnings.simplefilter("ignore")
    if guarded:
        torchward.protect()
    if torch.cuda.is_available():
        torch.ones(1, device="cuda")  # Creating the CUDA context is no part of the load.
    gc.collect()  # Touches each object, so that the load does not pay for the fork.
    started = time.perf_counter()
    state = load(path)
    seconds = time.perf_counter() - started
    assert state
    return seconds


def loads(title, make, options):
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        torch.save(state := make(), path := Path(folder, "model.pt"))
        fsync(path)
        contenders = {
            "torch.load": in_new_process(time_load, torch.load, path),
            "torchward.load, verified": in_new_process(time_load, torchward.load, path),
            "torch.load under the guard, verified": in_new_process(time_load, torch.load, path, True),
        }

        def load_own_file(peer):
            peer.save(state, own := Path(folder, peer.save.__name__))
            return in_new_process(time_load, peer.load, own)

        seconds = race(contenders, options.rounds) | race_peers(options, load_own_file)
    print_ratios(f"{title}: a load from the page cache", seconds, "torch.load")


def time_first_save(save, folder, device, prepared=False):
    state = large(device=device)
    if prepared:
        torchward.prepare_async(state)
        time.sleep(1.5)  # A job would be training.
    if device == "cuda":
        torch.cuda.synchronize()
    return afresh(folder, partial(save, state))()


def first_stall(options, device="cpu"):
    first = partial(in_new_process, time_first_save)
    contenders = {
        "torch.save": first(torch.save, options.folder, device),
        "save_async": first(torchward.save_async, options.folder, device),
        "save_async after prepare_async": first(torchward.save_async, options.folder, device, True),
    }
    print_ratios("1 GiB: the first stall in a process", race(contenders, min(options.rounds, 3)), "torch.save")


def held_by_resume(options, device):
    """The medians of what a snapshot and its digests hold the loop for, leaving out the first snapshot."""
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        Path(folder, "job.py").write_text(RESUMED_JOB)
        run = [sys.executable, "-m", "torchward", "run", "--record=record", "--resume=state", "--save-every=1s", "--"]
        job = [sys.executable, "job.py", json.dumps([LAYERS, WIDTH, options.rounds + 1, device])]
        lines = subprocess.check_output(run + job, cwd=folder).splitlines()
    return map(statistics.median, zip(*map(json.loads, lines[1:]), strict=True))


def hold(options, device="cpu"):
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    model(torch.ones(1, WIDTH, device=device)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    state, steps = {"model": model.state_dict(), "optim": optimizer.state_dict()}, itertools.count(1)

    def with_checkpoints(path):
        with torchward.Checkpoints(path) as checkpoints:
            started = time.perf_counter()
            checkpoints.save(next(steps), {"model": model, "optim": optimizer})
            return time.perf_counter() - started

    contenders = {
        "torch.save": partial(torch.save, state),
        "save_async": partial(torchward.save_async, state),
        "Checkpoints": with_checkpoints,
    }
    afresh(options.folder, with_checkpoints)()
    seconds = race({name: afresh(options.folder, save) for name, save in contenders.items()}, options.rounds)
    seconds |= race_peers(options, lambda peer: peer.start and afresh(options.folder, partial(peer.start, state)))
    snapshot, digests = held_by_resume(options, device)
    seconds |= {"--resume": snapshot + digests, "  its snapshot": snapshot, "  its digests": digests}
    print_ratios("A model with Adam, 1 GiB: what a save holds the loop for", seconds, "torch.save")


def training(options, device="cpu"):
    state = large(device=device)
    model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(4)]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    batch = torch.randn(128, 1024, device=device)
    counts = []

    def step():
        started = time.perf_counter()
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        loss.item()  # Waits for a GPU.
        return time.perf_counter() - started

    def steps_until(future):
        steps = [step()]
        while not future.done():
            steps.append(step())
        future.result()
        counts.append(len(steps))
        return statistics.mean(steps)

    def during_raw_write(path):
        with ThreadPoolExecutor(1) as pool:
            return steps_until(pool.submit(raw_write, path, size_of(state)))

    during_save = afresh(options.folder, lambda path: steps_until(torchward.save_async(state, path)))
    during_save()
    contenders = {
        "alone": lambda: statistics.mean(step() for _ in range(counts[0])),
        "while save_async writes 1 GiB": during_save,
        "during a raw write of 1 GiB": afresh(options.folder, during_raw_write),
    }
    print_ratios(
        f"A training step on {device}, {torch.get_num_threads()} threads", race(contenders, options.rounds), "alone"
    )


def scaling(options):
    items = list(large(4_000_000_000).items())

    def per_gigabyte(megabytes):
        state = dict(items[: len(items) * megabytes // 4000])
        save = afresh(options.folder, partial(torchward.save, state))
        return lambda: save() / size_of(state) * 1e9

    contenders = {f"{megabytes} MB": per_gigabyte(megabytes) for megabytes in (400, 1000, 2000, 4000)}
    print_ratios("torchward.save, per GB", race(contenders, min(options.rounds, 3)), "400 MB")


def cuda(options):
    """Tensors on the GPU, and loaded back to it. No peer loads, because each would need to be told the device."""
    title, make = f"1 GiB on {torch.cuda.get_device_name()}, torch {torch.__version__}", partial(large, device="cuda")
    saves(title, make, options)
    loads(title, make, argparse.Namespace(**vars(options) | {"peers": {}}))
    for part in (first_stall, hold, training):
        part(options, "cuda")


PARTS = {
    "small-load": partial(loads, "20,000 tensors, 72 MiB", small),
    "small-save": partial(saves, "20,000 tensors, 72 MiB", small),
    "large-load": partial(loads, "1 GiB in 300 tensors", large),
    "large-save": partial(saves, "1 GiB in 300 tensors", large),
    "first-stall": first_stall,
    "hold": hold,
    "training": training,
}
ON_REQUEST = {"scaling": scaling, "cuda": cuda}


def main():
    parser, parts = argparse.ArgumentParser(description=__doc__.splitlines()[0]), PARTS | ON_REQUEST
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; by default all but the last two")
    parser.add_argument("--folder", help="a folder on the disk to measure; the temporary folder by default")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--peers", default=",".join(peers.INSTALLED), help="by default those that are installed")
    parser.add_argument("--peer-rounds", type=int, default=1, help="some peers take ten times as long as torch")
    options = parser.parse_args()
    chosen = list(filter(None, options.peers.split(",")))
    if unknown := (set(options.parts) - set(parts)) | (set(chosen) - set(peers.INSTALLED)):
        parser.error(f"no such part or installed peer: {', '.join(unknown)}")
    options.peers = {name: peers.ALL[name] for name in chosen}
    modules = [peers.MODULES.get(name, name) for name in chosen]
    for module in modules:  # No import is timed.
        importlib.import_module(module)
    own = [f"torchward.serialization.{name}" for name in ("loading", "background")]
    multiprocessing.set_forkserver_preload(["torch.distributed.checkpoint", *own, *modules])
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory(dir=options.folder) as options.folder:
        for part in options.parts or PARTS:
            parts[part](options)


if __name__ == "__main__":
    main()
