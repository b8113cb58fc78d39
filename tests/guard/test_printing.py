import json

import pytest

from tests.supervisor.jobs import Jobs
from tests.supervisor.process.test_terminal import converse
from tests.support.processes import torchward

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
