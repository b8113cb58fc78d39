"""Kill a job with SIGKILL at random moments, resume it, and compare its final weights with an unstopped run's.

python benchmarks/resume_kills.py [MOMENTS]

The results go to standard output. Standard error has the traceback of each rank whose peer was killed.
"""

import os
import sys
import tempfile
from pathlib import Path

ROOT = str(Path(__file__).parents[1])
JOBS = {
    "one process, with a loader's worker": (1, {"workers": 1}),
    "two ranks, DDP": (2, {"wrap": "ddp"}),
}

if __name__ == "__main__":
    os.chdir(ROOT)  # The fork server imports from its working folder.
    os.environ["PYTHONWARNINGS"] = "ignore"
    sys.path.insert(0, ROOT)
    from tests.checkpoint.killing import kill_and_resume

    moments = int(sys.argv[1]) if sys.argv[1:] else 100
    exact = True
    for name, (ranks, job) in JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            starts, same = zip(*kill_and_resume(folder, ranks, moments, job), strict=True)
        print(
            f"{name}: {sum(same)} of {moments} bit-identical, resumed at {len(set(starts))} different steps", flush=True
        )
        exact &= all(same)
    sys.exit(not exact)
