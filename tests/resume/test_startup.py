"""Scripts that the real command starts, in the ways that people start them."""

import sys

from tests.support.processes import run, torchward

TRAIN = """
import os, random, signal, sys
import numpy, torch

def train(rank=0):
    # Nothing is seeded, and the split is not among the variables that the loop changes.
    data = torch.utils.data.TensorDataset(torch.randn(40, 2) + random.random() + numpy.random.rand())
    part, _ = torch.utils.data.random_split(data, [32, 8])
    model = torch.nn.Linear(2, 1)
    for epoch in range(3):
        for index, (x,) in enumerate(torch.utils.data.DataLoader(part, 4, shuffle=True)):
            model(x).sum().backward()
            if (epoch, index) == (1, 2) and os.environ.get("STOP") == sys.argv[1]:
                os.kill(os.getpid(), signal.SIGTERM)
    print("finished", sys.argv[1])

if __name__ == "__main__":
    torch.multiprocessing.spawn(train) if sys.argv[1] == "spawned" else train()
"""


def stop_and_resume(folder, script, stop):
    (folder / "job.sh").write_text(f"set -e\nexport STOP=$(cat stop)\n{script.format(python=sys.executable)}")
    (folder / "stop").write_text(stop)
    first = torchward("run", "--resume", "state", "--", "sh", "job.sh", cwd=folder)
    assert first.returncode != 0
    assert "saved step 11 (epoch 1, batch 3)" in first.stderr, first.stderr
    (folder / "stop").write_text("")
    second = torchward("run", "--resume", "state", "--", "sh", "job.sh", cwd=folder)
    assert second.returncode == 0, second.stderr
    assert "resumed at step 11 (epoch 1, batch 3); 3 replayed steps match the first run exactly" in second.stderr
    return second


def test_unseeded_scripts_that_run_in_turn_resume_as_a_file_and_as_a_module(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/train.py").write_text(TRAIN)
    second = stop_and_resume(tmp_path, "{python} package/train.py one\n{python} -m package.train two", "two")
    assert second.stdout == "finished one\nfinished two\n"
    assert second.stderr.count("match the first run exactly") == 2


def test_a_spawned_process_resumes(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    assert stop_and_resume(tmp_path, "{python} train.py spawned", "spawned").stdout == "finished spawned\n"


def test_the_main_script_sees_what_it_sees_under_plain_python(tmp_path):
    source = '''"""The docstring."""
from __future__ import annotations
import pickle, sys
print(__doc__, __name__, __file__, __spec__, __package__, type(__loader__), sys.argv, sys.path[0])
def search(count):
    while count:
        count = int.__call__(count - 1)
    else:
        print("else")
    for key in "ab":
        search.calls(key)
search(2)
'''
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/job.py").write_text(source)
    plain = run(sys.executable, "tools/job.py", "-x", cwd=tmp_path)
    resumable = torchward("run", "--resume", "state", "--", sys.executable, "tools/job.py", "-x", cwd=tmp_path)
    assert (resumable.returncode, resumable.stdout) == (1, plain.stdout)
    assert plain.stderr in resumable.stderr
