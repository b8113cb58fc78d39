"""save, load and save_async beside torch, safetensors, torch.distributed.checkpoint and a raw write.

python benchmarks/saving.py [--folder DIR] [--rounds N] [PART...]
"""

import argparse
import ctypes
import gc
import mmap
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from timing import print_ratios, race

import torchward

MIB = 1 << 20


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


def saves(title, state, folder, rounds, flat, dcp_rounds):
    contenders = {
        "torch.save": lambda path: torch.save(state, path),
        "torch.save + fsync": lambda path: (torch.save(state, path), fsync(path)),
        "raw write + fsync": lambda path: raw_write(path, size_of(state)),
        "torchward.save": lambda path: torchward.save(state, path),
        "torchward.save_async, stall": lambda path: torchward.save_async(state, path),
    }
    if flat:
        contenders["safetensors + fsync"] = lambda path: write_safetensors(state, path)
    slow = {
        "dcp.save": lambda path: dcp.save(state, checkpoint_id=path, no_dist=True),
        "dcp.async_save, stall": lambda path: dcp.async_save(state, checkpoint_id=path, no_dist=True),
    }
    memory = extra_memory(afresh(folder, contenders["torchward.save"]))
    first = afresh(folder, contenders["torchward.save_async, stall"])()
    seconds = race({name: afresh(folder, save) for name, save in contenders.items()}, rounds)
    seconds |= race({name: afresh(folder, save) for name, save in slow.items()}, min(rounds, dcp_rounds))
    print_ratios(f"{title}: saving under a new name", seconds, "torch.save + fsync")
    for ours, peer in [
        ("torchward.save", "torch.save + fsync"),
        ("torchward.save", "safetensors + fsync"),
        ("torchward.save", "torch.save"),
        ("torchward.save", "dcp.save"),
        ("torchward.save", "raw write + fsync"),
        ("torchward.save_async, stall", "torch.save"),
        ("torchward.save_async, stall", "dcp.async_save, stall"),
    ]:
        if peer in seconds:
            print(f"  {ours} / {peer}: {seconds[ours] / seconds[peer]:.2f}")
    print(f"  the first stall, once / torch.save: {first / seconds['torch.save']:.2f}")
    print(f"  extra memory of torchward.save: {memory / MIB:.0f} MiB")


def overwrites(title, state, folder, rounds):
    def over(save):
        def contender():
            started = time.perf_counter()
            save(state, path)
            seconds = time.perf_counter() - started
            fsync(path)
            return seconds

        path = folder / f"{save.__module__}.pt"
        contender()
        return contender

    seconds = race({"torch.save": over(torch.save), "torchward.save": over(torchward.save)}, rounds)
    print_ratios(f"{title}: saving over the last checkpoint", seconds, "torch.save")
    empty(folder)


def empty(folder):
    for file in folder.iterdir():
        file.unlink()


def extra_memory(action):
    """How far `action` raises the resident size, once the allocator has given back what it can."""

    def status(key):
        return int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0]) << 10

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    action()
    return status("VmHWM") - before


def write_safetensors(state, path):
    from safetensors.torch import save_file

    save_file(state, path)
    fsync(path)


def read_safetensors(path):
    from safetensors.torch import load_file

    return {name: tensor.clone() for name, tensor in load_file(path).items()}


def time_load(load, path, guarded):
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


def in_new_process(load, path, *, guarded=False):
    """A second load in one process reuses the first one's memory, and may be twice as fast."""

    def contender():
        with multiprocessing.get_context("forkserver").Pool(1) as pool:
            return pool.apply(time_load, (load, path, guarded))

    return contender


def loads(title, state, folder, rounds, flat):
    torch.save(state, path := folder / "model.pt")
    fsync(path)
    contenders = {
        "torch.load": in_new_process(torch.load, path),
        "torchward.load, verified": in_new_process(torchward.load, path),
        "torch.load under the guard, verified": in_new_process(torch.load, path, guarded=True),
    }
    if flat:
        write_safetensors(state, other := folder / "model.safetensors")
        contenders["safetensors, read into memory"] = in_new_process(read_safetensors, other)
    print_ratios(f"{title}: loading from the page cache", race(contenders, rounds), "torch.load")
    empty(folder)


def compare(title, make, *, flat=True, dcp_rounds):
    def part(folder, rounds):
        state = make()
        saves(title, state, folder, rounds, flat=flat, dcp_rounds=dcp_rounds)
        overwrites(title, state, folder, min(rounds, 3))
        loads(title, state, folder, rounds, flat)

    return part


def cuda(folder, rounds):
    """Tensors on the GPU: 1 GiB in 300 of them, and loaded back to the GPU."""
    state = {name: tensor.cuda() for name, tensor in large().items()}
    title = f"1 GiB in 300 tensors on {torch.cuda.get_device_name()}, torch {torch.__version__}"
    saves(title, state, folder, rounds, flat=False, dcp_rounds=1)
    loads(title, state, folder, rounds, flat=False)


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
    print_ratios("torchward.save, per GB", race(contenders, min(rounds, 3)), "400 MB")


PARTS = {
    "L": compare("L, 1 GiB in 300 tensors", large, dcp_rounds=3),
    "S": compare("S, 20,000 tensors, 72 MiB", small, dcp_rounds=1),
    "gpt2": compare("GPT-2 with AdamW, 1.5 GB", gpt2, flat=False, dcp_rounds=1),
    "training": training,
    "scaling": scaling,
}
if torch.cuda.device_count():
    PARTS["cuda"] = cuda


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--folder", help="a folder on the disk to measure; the temporary folder by default")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    warnings.filterwarnings("ignore", module="torch.distributed")
    multiprocessing.set_forkserver_preload(["torch.distributed.checkpoint", "torchward.serialization.loading"])
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for part in arguments.parts or PARTS:
            PARTS[part](Path(folder), arguments.rounds)


if __name__ == "__main__":
    main()
