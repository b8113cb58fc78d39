"""What `torchward run` costs a job that works: start-up, steps, loading, tiny saves, plain files and memory files.

python benchmarks/guard_overhead.py [--rounds N] [--only NAME,NAME]

The names are empty, startup, steps, watch, loader, saves, reads, writes, rewrites and memfd.
"""

import argparse
import compileall
import glob
import importlib.util
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import print_ratios, race

TINY_FILES = 5000
PLAIN_FILES = 100_000
WATCHED_STEPS, STEP_SECONDS = 3000, 0.005


def empty():
    pass


def startup():
    import torch  # noqa: F401


def steps():
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(256, 768), torch.nn.ReLU(), torch.nn.Linear(768, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    inputs, labels = torch.randn(32, 256), torch.randint(10, (32,))

    def train(count):
        for _ in range(count):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    train(100)
    started = time.perf_counter()
    train(1500)
    print(time.perf_counter() - started)


def watch():
    """Time the watch on steps directly, since whole runs differ by far more than it costs. Linux only.

    Steps take turns with and without the hook, and only the call that it is on is timed. To that comes the CPU time
    of the guard's thread, as if all of it were taken from the step.
    """
    import torch

    def threads():
        return {path: int(Path(path).read_text().split()[0]) / 1e9 for path in glob.glob("/proc/self/task/*/schedstat")}

    def timed(function, seconds):
        def call(*args, **kwargs):
            started = time.perf_counter()
            result = function(*args, **kwargs)
            seconds.append(time.perf_counter() - started)
            return result

        return call

    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(256, 768), torch.nn.ReLU(), torch.nn.Linear(768, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    inputs, labels = torch.randn(128, 256), torch.randint(10, (128,))
    before = threads()
    torch.ones((), requires_grad=True).backward()  # This starts the guard's thread.
    (thread,) = threads().keys() - before.keys()
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    hooked, plain, hook = [], [], torch.autograd._make_grads
    calls = timed(hook, hooked), timed(hook.__wrapped__, plain)
    for step in range(WATCHED_STEPS):
        if step == WATCHED_STEPS // 3:  # A rank is sampled more often in its first steps.
            started, spent = time.perf_counter(), threads()[thread]
        torch.autograd._make_grads = calls[step % 2]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    share = (threads()[thread] - spent) / (time.perf_counter() - started)
    cost = statistics.median(hooked) - statistics.median(plain)
    if os.environ.get("RANK", "0") == "0":
        total = cost / STEP_SECONDS + share
        print(f"hook {cost * 1e6:.1f} us a step, thread {share:.3%} of a core: {total:.2%} of a 5 ms step", flush=True)
    os._exit(0)  # gloo can deadlock at exit.


def print_cost_of_watch():
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    for name, launcher in (("one process", []), ("one of two ranks", torchrun)):
        with tempfile.TemporaryDirectory() as folder:
            run = [sys.executable, "-m", "torchward", "run", "--record", folder, "--", sys.executable, *launcher]
            result = subprocess.run([*run, os.path.abspath(__file__), "--job", "watch"], capture_output=True, text=True)
        print(f"watch, {name}: {result.stdout.strip() or result.stderr}")


def loader():
    """Samples that cost next to nothing, so that the time is the loader's own: 64 images of 3x64x64 a batch."""
    import torch

    images = torch.utils.data.TensorDataset(torch.randn(256, 3, 64, 64), torch.arange(256))
    order = [index % 256 for index in range(64 * 600)]
    batches = iter(torch.utils.data.DataLoader(images, 64, sampler=order, num_workers=2))
    for _ in range(50):
        next(batches)
    started = time.perf_counter()
    for _ in range(540):
        next(batches)
    print(time.perf_counter() - started)


def saves():
    import torch

    for number in range(TINY_FILES):
        torch.save({"features": torch.zeros(64), "label": number}, f"{number}.pt")


def write_files(count):
    started = time.perf_counter()
    for number in range(count):
        with open(f"{number}.bin", "wb") as file:
            file.write(bytes(200))
    return time.perf_counter() - started


def reads():
    write_files(1000)
    names = [f"{number % 1000}.bin" for number in range(3 * PLAIN_FILES)]
    started = time.perf_counter()
    for name in names:
        with open(name, "rb") as file:
            file.read()
    print(time.perf_counter() - started)


def writes():
    print(write_files(PLAIN_FILES))


def rewrites():
    """The first of these overwrites are backed up, and the rest are taken for a cache."""
    write_files(2000)
    print(write_files(2000))


JOBS = {job.__name__: job for job in (empty, startup, steps, watch, loader, saves, reads, writes, rewrites)}


def contender(job, *, guarded, before=()):
    """Runs `job` in a new process and an empty folder. Its time is the one that it prints, else the whole command's."""

    def once():
        folder = tempfile.mkdtemp()
        run = [sys.executable, "-m", "torchward", "run", "--record", f"{folder}/record", "--"] if guarded else []
        command = [*before, *run, sys.executable, os.path.abspath(__file__), "--job", job]
        try:
            started = time.perf_counter()
            output = subprocess.run(command, cwd=folder, check=True, capture_output=True).stdout
            return float(output or time.perf_counter() - started)
        finally:
            shutil.rmtree(folder)

    return once


def with_shm(size):
    return ["unshare", "-Urm", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs /dev/shm && exec "$@"', "sh"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--only", default=",".join([*JOBS, "memfd"]))
    parser.add_argument("--job", choices=JOBS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        JOBS[options.job]()
        return
    # As an installation does. In a checkout with PYTHONDONTWRITEBYTECODE set, every start would compile the package.
    compileall.compile_dir(importlib.util.find_spec("torchward").submodule_search_locations[0], quiet=1)
    for name in options.only.split(","):
        if name == "watch":
            print_cost_of_watch()
            continue
        if name == "memfd":
            contenders = {
                "python": contender("loader", guarded=False, before=with_shm("1g")),
                "torchward run, /dev/shm of 1 MB": contender("loader", guarded=True, before=with_shm("1m")),
            }
        else:
            contenders = {"python": contender(name, guarded=False), "torchward run": contender(name, guarded=True)}
        if name in ("steps", "loader", "reads", "writes"):  # What two runs of the same thing differ by.
            contenders["python, again"] = contenders["python"]
        print_ratios(name, race(contenders, options.rounds), "python")


if __name__ == "__main__":
    main()
