"""What `run --resume` costs: steps between snapshots, hot Python loops, the size of a snapshot, and catching up.

python benchmarks/resume_overhead.py [--rounds N] [--only steps,python,size,catch-up] [--samples N]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import print_ratios, race

# Each job prints its own measure last. Timing begins once the first snapshot is over.
STEPS = """
import time, torch
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Linear(256, 1536), torch.nn.ReLU(), torch.nn.Linear(1536, 10))
optimizer = torch.optim.AdamW(model.parameters())
data = torch.utils.data.TensorDataset(torch.randn(6400, 256), torch.randint(10, (6400,)))
loader = torch.utils.data.DataLoader(data, 64, shuffle=True)
for epoch in range(11):
    if epoch == 1:
        started = time.perf_counter()
    for inputs, labels in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
print(time.perf_counter() - started)  # Of 1,000 steps, so it is also the milliseconds of one.
"""
PYTHON = """
import time, torch

def tokenize(count):
    total = 0
    for row in range(count):
        for column in range(5):
            total += row ^ column
    return total

weight = torch.ones(4, requires_grad=True)
seconds = []
for step in range(60):
    started = time.perf_counter()
    tokenize(50_000)
    total = 0
    for number in range(100_000):
        total += number
    seconds.append(time.perf_counter() - started)
    weight.sum().backward()
print(sorted(seconds)[30])  # The median step, which a busy neighbour does not move.
"""
LORA = """
import torch

class Adapted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.base = torch.nn.Linear(2048, 2048).requires_grad_(False)
        self.down, self.up = torch.nn.Linear(2048, 16, bias=False), torch.nn.Linear(16, 2048, bias=False)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))

model = torch.nn.Sequential(*(Adapted() for _ in range(8)))
adapter = [each for each in model.parameters() if each.requires_grad]
optimizer = torch.optim.AdamW(adapter)
for step in range(12):
    model(torch.randn(4, 2048)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print(sum(each.nbytes for each in model.parameters()), 3 * sum(each.nbytes for each in adapter))
"""
# It stops itself at nine tenths of its epoch. Each launch prints the samples that it loaded, and the time before that.
CATCH_UP = """
import os, signal, sys, time, torch

class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return int(sys.argv[1])

    def __getitems__(self, indices):
        os.write(1, b"loaded %d %f\\n" % (len(indices), time.time()))
        return list(torch.tensor(indices).float()[:, None] / len(self))

model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(Samples(), 100, shuffle=True)
for step, inputs in enumerate(loader):
    optimizer.zero_grad()
    model(inputs).square().mean().backward()
    optimizer.step()
    if step == len(loader) * 9 // 10 and os.environ.get("STOP"):
        os.kill(os.getpid(), signal.SIGTERM)
"""


def launch(folder, source, *options, arguments=(), plain=False, check=True, **environment):
    """Run a job in `folder`, and return its lines of output."""
    Path(folder, "job.py").write_text(source)
    run = [] if plain else [sys.executable, "-m", "torchward", "run", "--record", "record", *options, "--"]
    command = [*run, sys.executable, "job.py", *arguments]
    result = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    if (check and result.returncode) or "no snapshots" in result.stderr:
        sys.exit(result.stderr)
    return result.stdout.splitlines()


def compare(title, source, rounds):
    """All get one hash seed. It decides which of a script's globals collide, and moves a hot loop by 10%."""

    def contender(*options, plain=False):
        def measure():
            with tempfile.TemporaryDirectory() as folder:
                return float(launch(folder, source, *options, plain=plain, PYTHONHASHSEED="1")[-1])

        return measure

    contenders = {
        "python": contender(plain=True),
        "python, again (the noise)": contender(plain=True),
        "torchward run": contender(),
        "torchward run --resume": contender("--resume", "state"),
    }
    print_ratios(title, race(contenders, rounds), "python")


def size():
    with tempfile.TemporaryDirectory() as folder:
        model, trained = map(int, launch(folder, LORA, "--resume", "state")[-1].split())
        snapshot = max(Path(folder, "state").glob("step-*.pt")).stat().st_size
    print("A LoRA job's snapshot")
    for name, value in {
        "the whole model": model,
        "its adapter and optimizer": trained,
        "the snapshot": snapshot,
    }.items():
        print(f"  {name:<44}{value / 1e6:9.1f} MB")


def catch_up(samples):
    print(f"Catching up to nine tenths of an epoch of {samples:,} samples")
    with tempfile.TemporaryDirectory() as folder:
        for name, stop in (("the first launch", "1"), ("the resumed launch", "")):
            started = time.time()
            lines = launch(folder, CATCH_UP, "--resume", "state", arguments=[str(samples)], check=not stop, STOP=stop)
            loads = [line.split()[1:] for line in lines]
            seconds, loaded = float(loads[0][1]) - started, sum(int(number) for number, _ in loads)
            print(f"  {name:<24}{seconds:6.1f} s to its first batch; it loaded {loaded:,} samples", flush=True)
        print(f"  verdict: {json.loads(Path(folder, 'record', 'report.json').read_text())['resume']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", default="steps,python,size,catch-up")
    parser.add_argument("--samples", type=int, default=1_000_000)
    options = parser.parse_args()
    parts = {
        "steps": lambda: compare("1,000 training steps between snapshots", STEPS, options.rounds),
        "python": lambda: compare("Hot Python loops, in a function and in the training loop", PYTHON, options.rounds),
        "size": size,
        "catch-up": lambda: catch_up(options.samples),
    }
    for name in options.only.split(","):
        parts[name]()


if __name__ == "__main__":
    main()
