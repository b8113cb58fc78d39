import json

import pytest

from tests.supervisor.jobs import Jobs
from tests.supervisor.process.test_terminal import converse
from tests.support.processes import run, torchward

JOB = """
import torch
print(sys.stdout.isatty(), type(sys.stdout).__name__, sys.stdout is sys.__stdout__, sys.stdout.write(""))
subprocess.run([sys.executable, "-c", "import torch; print('for the parent only')"], stdout=subprocess.PIPE)
for step in range(5000):
    print("step", step)
print("\\rbar 1\\rbar 2", end="")
"""


@pytest.mark.slow
def test_what_python_prints_to_a_terminal_is_recorded_and_the_screen_is_the_same(tmp_path):
    jobs = Jobs(tmp_path)
    job = jobs.script(JOB)
    assert converse(jobs.command(job), tmp_path) == converse(job, tmp_path)
    assert json.loads(torchward("report", "--json", tmp_path / "record").stdout)["stdout"][-2:] == [
        "step 4999",
        "bar 2",
    ]
    assert not any("parent only" in path.read_text() for path in (tmp_path / "record").iterdir())


COMPILED = """
import torch, traceback
@torch.compile(backend="eager")
def double(x, step):
    print("step", step)
    return x * 2
for step in range(3):
    double(torch.ones(1), step)
print(torch._dynamo.utils.counters["frames"])
try:
    print("\\ud800")
except UnicodeError as error:
    print(sys.version_info >= (3, 11) and len(traceback.extract_tb(error.__traceback__)))
"""


@pytest.mark.slow
def test_the_copy_is_neither_compiled_nor_in_a_traceback(tmp_path):
    jobs = Jobs(tmp_path)
    job = jobs.script(COMPILED)
    assert run(*jobs.command(job), cwd=tmp_path).stdout == run(*job, cwd=tmp_path).stdout != ""
