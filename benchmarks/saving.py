"""save, load and save_async beside torch, safetensors, torch.distributed.checkpoint and a raw write.

python benchmarks/saving.py [--folder DIR] [--rounds N] [PART...]
"""

import argparse
import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from timing import print_ratios, race

import torchward

MIB = 1 << 20

# A second load in one process reuses the first one's memory, and may be twice as fast. So each gets a fresh process.
LOAD = """
import sys, time, torch, safetensors.torch, torchward.checkpoint.loading
path = sys.argv[1]
started = time.perf_counter()
state = {}
print(time.perf_counter() - started)
"""


def large(size=1024 * MIB):
    block = torch.randn(1024 * MIB // 300 // 4)
    return {f"layers.{i}.weight": block + i for i in range(round(size / block.nbytes))}


def small():
    return {f"layers.{i}.weight": torch.randn(944) for i in range(20_000)}


def gpt2():
    """GPT-2 (124M) with AdamW's state after one step."""
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config())
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randint(50_000, (1, 8))).logits.mean().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def fsync(path):
    fd = os.open(path, os.O_RDONLY)
    os.fsync(fd)
    os.close(fd)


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
    """A contender that times `save(path)` to a new name, and leaves no file or unwritten page for the next."""

    def contender():
        place = Path(tempfile.mkdtemp(dir=folder))
        started = time.perf_counter()
        result = save(place / "model.pt")
        seconds = result if isinstance(result, float) else time.perf_counter() - started
        if hasattr(result, "result"):
            result.result()
        shutil.rmtree(place)
        fsync(folder)
        return seconds

    return contender


def size_of(state):
    return sum(map(size_of, state.values())) if isinstance(state, dict) else getattr(state, "nbytes", 0)


def saves(title, state, folder, rounds, flat=True, with_dcp=True):
    contenders = {
        "torch.save": lambda path: torch.save(state, path),
        "torch.save + fsync": lambda path: (torch.save(state, path), fsync(path)),
        "raw write + fsync": lambda path: raw_write(path, size_of(state)),
        "torchward.save": lambda path: torchward.save(state, path),
        "torchward.save_async, stall": lambda path: torchward.save_async(state, path),
    }
    if flat:
        contenders["safetensors + fsync"] = lambda path: (safetensors.torch.save_file(state, path), fsync(path))
    if with_dcp:
        contenders["dcp.save"] = lambda path: dcp.save(state, checkpoint_id=path, no_dist=True)
        contenders["dcp.async_save, stall"] = lambda path: dcp.async_save(state, checkpoint_id=path, no_dist=True)
    first = afresh(folder, contenders["torchward.save_async, stall"])()
    seconds = race({name: afresh(folder, save) for name, save in contenders.items()}, rounds)
    print_ratios(f"{title}: saving", seconds, "torch.save + fsync")
    for ours, peer in [
        ("torchward.save", "torch.save + fsync"),
        ("torchward.save", "safetensors + fsync"),
        ("torchward.save", "torch.save"),
        ("torchward.save", "raw write + fsync"),
        ("torchward.save_async, stall", "torch.save"),
    ]:
        if peer in seconds:
            print(f"  {ours} / {peer}: {seconds[ours] / seconds[peer]:.2f}")
    print(f"  the first stall, once / torch.save: {first / seconds['torch.save']:.2f}")
    print(
        f"  extra memory of torchward.save: {extra_memory(afresh(folder, contenders['torchward.save'])) / MIB:.0f} MiB"
    )


def extra_memory(action):
    """How far `action` raises the resident size, once the allocator has given back what it can."""
    import ctypes

    def status(key):
        return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) << 10

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def loads(title, state, folder, rounds, flat=True):
    def fresh(call, path):
        return lambda: float(subprocess.check_output([sys.executable, "-c", LOAD.format(call), path]))

    torch.save(state, path := folder / "model.pt")
    fsync(path)
    contenders = {
        "torch.load": fresh("torch.load(path)", path),
        "torchward.load, verified": fresh("torchward.load(path)", path),
    }
    if flat:
        safetensors.torch.save_file(state, other := folder / "model.safetensors")
        fsync(other)
        copied = "{name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}"
        contenders["safetensors, read into memory"] = fresh(copied, other)
    print_ratios(f"{title}: loading from the page cache", race(contenders, rounds), "torch.load")
    for file in folder.glob("model.*"):
        file.unlink()


def compare(title, make, flat=True, with_dcp=True):
    def part(folder, rounds):
        state = make()
        saves(title, state, folder, rounds, flat, with_dcp)
        loads(title, state, folder, rounds, flat)

    return part


def training(folder, rounds):
    """The time that a checkpoint adds to a fixed amount of training, which is long enough to hide the write."""
    state = large()
    model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(4)])
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    batch = torch.randn(128, 1024)
    during = []

    def step():
        started = time.perf_counter()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        return time.perf_counter() - started

    def in_background(path):
        future, steps = torchward.save_async(state, path), []
        while not future.done():
            steps.append(step())
        future.result()
        during.append(len(steps))
        return statistics.mean(steps)

    afresh(folder, in_background)()
    contenders = {
        "a step alone": lambda: statistics.mean(step() for _ in range(during[0])),
        "a step while 1 GiB is written": afresh(folder, in_background),
    }
    print_ratios(f"Training on {torch.get_num_threads()} threads", race(contenders, rounds), "a step alone")


def scaling(folder, rounds):
    items = list(large(4_000_000_000).items())

    def per_gigabyte(megabytes):
        state = dict(items[: len(items) * megabytes // 4000])
        save = afresh(folder, lambda path: torchward.save(state, path))
        return lambda: save() / size_of(state) * 1e9

    contenders = {f"{megabytes} MB": per_gigabyte(megabytes) for megabytes in (400, 1000, 2000, 4000)}
    print_ratios("torchward.save, per GB", race(contenders, rounds), "400 MB")


PARTS = {
    "L": compare("L, 1 GiB in 300 tensors", large),
    "S": compare("S, 20,000 tensors, 72 MiB", small),
    "gpt2": compare("GPT-2 with AdamW, 1.5 GB", gpt2, flat=False),
    "training": training,
    "scaling": scaling,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--folder", help="a folder on the disk to measure; the temporary folder by default")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    warnings.filterwarnings("ignore", module="torch.distributed")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for part in arguments.parts or PARTS:
            PARTS[part](Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
