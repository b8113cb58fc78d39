"""The whole `torchward check` command, beside `python -m zipfile -t` and a raw read, on a warm cache.

python benchmarks/check.py [--huge] [FOLDER]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from timing import command, print_ratios, race

RAW_READ = "import sys\nfile, chunk = open(sys.argv[1], 'rb', 0), bytearray(1 << 20)\nwhile file.readinto(chunk): pass"
# A small process stands between: a child's peak counts what it inherits, and this one has imported torch.
PEAK_KIB = (
    "import resource, subprocess, sys\n"
    "subprocess.run(sys.argv[1:], check=True, capture_output=True)\n"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
CASES = {"1 GiB in 300 tensors": (300, (1 << 30) // 300), "20,000 small tensors": (20_000, 3776)}
HUGE = {"4.5 GiB in one tensor": (1, 9 << 29)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help="where the files go")
    parser.add_argument("--huge", action="store_true", help="also a file over 4 GiB")
    arguments = parser.parse_args()
    for title, (tensors, size) in (CASES | HUGE if arguments.huge else CASES).items():
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            path = Path(folder, "model.pt")
            torch.save({f"layers.{n}.weight": torch.full([size // 4], n + 0.1) for n in range(tensors)}, path)
            # Bytecode is cached, as it is once a package is installed.
            os.environ.update(PYTHONPYCACHEPREFIX=f"{folder}/bytecode", PYTHONDONTWRITEBYTECODE="")
            check = [sys.executable, "-m", "torchward", "check", path]
            contenders = {
                "python -m zipfile -t": command(sys.executable, "-m", "zipfile", "-t", path),
                "torchward check": command(*check),
                "raw read, one thread": command(sys.executable, "-c", RAW_READ, path),
            }
            race(contenders, rounds=1)
            print_ratios(title, race(contenders, rounds=7), "python -m zipfile -t")
            peak = int(subprocess.check_output([sys.executable, "-c", PEAK_KIB, *check]))
            print(f"  peak memory of torchward check: {peak / 1024:.0f} MiB")


if __name__ == "__main__":
    main()
