"""The share of wall time that is kept training, for a job that is killed at random.

python benchmarks/kept_training.py [--kills N] [--scale N] [--width N]

It stands for a job that fails every 30 minutes, and whose script saves after each epoch of 10 minutes. Those two times
and the interval between snapshots are divided by the scale. A start of Python and a save cannot be, so the last column
works out the share at full scale from the measured costs. With `--scale 1`, the two shares agree.
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

FAILURE_SECONDS, EPOCH_SECONDS, STEP_SECONDS = 1800, 600, 0.025
SNAPSHOT_SECONDS = 15  # What a resumed job takes by default is 10 s at first, and 15 s after 50 minutes.

# It writes to standard output, because `--resume` would take a log file back to its snapshot.
JOB = """
import os, sys, time, torch
width, steps_per_epoch, step_seconds = int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.ReLU(), torch.nn.Linear(width, 1))
optimizer = torch.optim.Adam(model.parameters(), fused=True)
first = 0
if os.path.exists("last.pt"):
    saved = torch.load("last.pt")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first = saved["epoch"] + 1
for epoch in range(first, 10**6):
    for step in range(steps_per_epoch):
        started = time.monotonic()
        optimizer.zero_grad()
        model(torch.randn(4, width)).square().mean().backward()
        optimizer.step()
        time.sleep(max(0, started + step_seconds - time.monotonic()))  # As if it waited for a GPU.
        os.write(1, b"%d %d %f\\n" % (os.getpid(), epoch * steps_per_epoch + step, started))
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch}, "next.pt")
    os.replace("next.pt", "last.pt")
"""
AGAIN = ["sh", "-c", 'until "$@"; do [ $? = 137 ] || exit; done', "sh"]


def launches(launcher, lives, options):
    """Kill the job after each of `lives`, in seconds of training. Return each launch's steps and their start times."""
    steps_per_epoch = max(1, round(EPOCH_SECONDS / options.scale / STEP_SECONDS))
    job = [sys.executable, "job.py", str(options.width), str(steps_per_epoch), str(STEP_SECONDS)]
    steps, killed = {}, set()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        Path(folder, "job.py").write_text(JOB)
        with subprocess.Popen([*launcher, *job], cwd=folder, stdout=subprocess.PIPE, stderr=errors) as process:
            for pid, step, started in (map(float, line.split()) for line in process.stdout):
                (own := steps.setdefault(pid, [])).append((step, started))
                if pid in killed:
                    continue
                is_last = len(steps) > len(lives)
                if is_last or time.monotonic() - own[0][1] >= lives[len(steps) - 1]:
                    os.kill(int(pid), signal.SIGKILL if not is_last else signal.SIGTERM)
                    killed.add(pid)
        if len(steps) <= len(lives):
            errors.seek(0)
            sys.exit(f"The job was not restarted.\n{errors.read()}")
    return list(steps.values())


def report(name, launched, step, seconds_between_saves, scale):
    """The time runs from the first step of the first launch to the first step of the last."""
    pairs = list(pairwise(launched))
    wall, kept = launched[-1][0][1] - launched[0][0][1], launched[-1][0][0] * step
    restart = statistics.mean(after[0][1] - before[-1][1] - step for before, after in pairs)
    redone = statistics.mean(before[-1][0] + 1 - after[0][0] for before, after in pairs) * step
    held = 1 - (kept + len(pairs) * redone) / (wall - len(pairs) * restart)
    lost = restart + redone + (seconds_between_saves - seconds_between_saves / scale) / 2
    at_full_scale = (1 - lost / FAILURE_SECONDS) * (1 - held / scale)
    print(f"  {name:<28}{restart:8.2f} s{redone:8.2f} s{held:9.1%}{kept / wall:9.1%}{at_full_scale:12.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--scale", type=float, default=120)
    parser.add_argument("--width", type=int, default=1024, help="the state has 12 bytes times its square")
    options = parser.parse_args()
    chance = random.Random(0)
    lives = [chance.uniform(0.5, 1.5) * FAILURE_SECONDS / options.scale for _ in range(options.kills)]
    run = [sys.executable, "-m", "torchward", "run", "--record=record", "--resume=state", f"--restarts={options.kills}"]
    run += [f"--save-every={SNAPSHOT_SECONDS / options.scale}s", "--"]
    with ThreadPoolExecutor(2) as pool:  # The jobs mostly sleep, and are killed at different moments.
        ours, own = pool.submit(launches, run, lives, options), pool.submit(launches, AGAIN, lives[::-1], options)
    step = statistics.median(after[1] - before[1] for each in own.result() for before, after in pairwise(each))
    print(f"{options.kills} kills, one in {statistics.mean(lives):.0f} s; a state of {12e-6 * options.width**2:.0f} MB")
    print(f"  {'':<28}{'restart':>10}{'redone':>10}{'saving':>9}{'kept':>9}{'full scale':>12}")
    report("run --resume --restarts", ours.result(), step, SNAPSHOT_SECONDS, options.scale)
    report("the script's own, per epoch", own.result(), step, EPOCH_SECONDS, options.scale)


if __name__ == "__main__":
    main()
