"""Time `torchward explain` on long logs, against a Python loop that tests each line for one word."""

import argparse
import os
import random
import string
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import command, race

LOOP = "import sys\nfor line in open(sys.argv[1], errors='replace'):\n    if 'Error' in line: pass"
TRACEBACK = """\
[rank{rank}]: Traceback (most recent call last):
[rank{rank}]:   File "/app/train.py", line 88, in <module>
[rank{rank}]:     torch.save(state, path)
[rank{rank}]: OSError: [Errno 28] No space left on device
"""
PIECE = 3_000_000


def losses(step, rng):
    return (
        f"[rank{step % 8}]: 2025-03-04 10:{step // 60 % 60:02}:{step % 60:02},{step % 1000:03} INFO trainer: "
        f"epoch {step // 5000} step {step} loss {rng.random():.4f} lr {rng.random():.2e} error {rng.random():.3f}\n"
    )


def progress_bars(step, rng):
    share = step % 1000 / 1000
    bar = f"\rEpoch {step // 1000}: {share:4.0%}|{'█' * int(share * 30):<30}| {step % 1000}/1000 "
    return f"{bar}[00:{step % 60:02}<01:{step % 59:02}, {rng.random() * 9:.2f}it/s, loss={rng.random():.3f}]" + (
        "\n" if step % 1000 == 999 else ""
    )


def generated_text(step, rng):
    words = ("".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 9))) for _ in range(14))
    return f"sample {step}: {' '.join(words)}\n"


def tracebacks(step, rng):
    return TRACEBACK.format(rank=step % 512)


def one_line(step, rng):
    return f"step {step} error {rng.random():.4f} "


def write(path, kind, size):
    """Repeat a few megabytes of one kind of line, then end in a failure. Text is enciphered anew for each repeat."""
    rng, lines, length = random.Random(0), [], 0
    while length < PIECE:
        lines.append(kind(len(lines), rng).encode())
        length += len(lines[-1])
    piece, letters = b"".join(lines), string.ascii_lowercase.encode()
    with path.open("wb") as log:
        for _ in range(size // PIECE):
            cipher = bytes.maketrans(letters, bytes(rng.sample(letters, len(letters))))
            log.write(piece.translate(cipher) if kind is generated_text else piece)
        log.write(b"\n" + TRACEBACK.format(rank=0).encode())


def peak_memory(arguments):
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL)
    return os.wait4(process.pid, 0)[2].ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[30, 300])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, whatever this checkout and environment allow.
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["PYTHONPYCACHEPREFIX"] = folder
        path = Path(folder, "job.log")
        explain = [sys.executable, "-m", "torchward", "explain", path]
        path.write_text(TRACEBACK.format(rank=0))
        print(f"a short log: {race({'explain': command(*explain)}, 7)['explain']:.3f} s", flush=True)
        print(f"{'log':<24}{'explain':>9}{'loop':>9}{'ratio':>7}{'memory':>10}")
        for size in options.megabytes:
            for kind in (losses, progress_bars, generated_text, tracebacks, one_line):
                write(path, kind, size * 1_000_000)
                contenders = {"explain": command(*explain), "loop": command(sys.executable, "-c", LOOP, path)}
                ours, loop = race(contenders, options.rounds).values()
                name = f"{size} MB {kind.__name__.replace('_', ' ')}"
                print(
                    f"{name:<24}{ours:7.2f} s{loop:7.2f} s{ours / loop:7.1f}{peak_memory(explain):6.0f} MiB", flush=True
                )


if __name__ == "__main__":
    main()
