"""How long `doctor` takes, and what `run`'s quick checks add to a start, imports included."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import command, print_ratios, race

# `run` has loaded these by the time that it checks, so they are not the checks' cost.
QUICK_CHECKS = """
import sys, time
import torchward.cli.run, torchward.supervisor.run
folder = sys.argv[1] or None
if folder:
    from torchward.formats import search
started = time.perf_counter()
from torchward.doctor import quick_checks
quick_checks(folder, None, [sys.executable, "train.py"])
print(time.perf_counter() - started)
"""


def quick_checks(folder):
    return lambda: float(subprocess.check_output([sys.executable, "-c", QUICK_CHECKS, folder]))


def main():
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as bytecode:
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package is compiled once, not on each start.
        os.environ["PYTHONPYCACHEPREFIX"] = bytecode
        for step in range(10):
            Path(folder, f"step-{step}.pt").write_bytes(bytes(1000))
        contenders = {
            "python -c 'import torch'": command(sys.executable, "-c", "import torch"),
            "torchward doctor": command(sys.executable, "-m", "torchward", "doctor", "--checkpoint-dir", folder),
            "doctor --quick": command(sys.executable, "-m", "torchward", "doctor", "--quick"),
            "quick checks": quick_checks(""),
            "quick checks, with --checkpoint-dir": quick_checks(folder),
        }
        print_ratios("Preflight", race(contenders, rounds=5), "python -c 'import torch'")


if __name__ == "__main__":
    main()
