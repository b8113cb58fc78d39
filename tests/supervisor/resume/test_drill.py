import os
import shlex
import sys

import pytest

from tests.support.processes import TORCHWARD, run

TRAINS = """
    import torch

    os.remove("old.txt")
    log = open("log.txt", "w")
    model = torch.nn.Linear(4, 1)
    for step in range(1000):
        model(torch.randn(2, 4) + {offset}).square().sum().backward()
        print(step, file=log, flush=True)
        torch.save(model.state_dict(), "model.pt")
"""


def drill(jobs, *arguments):
    return run(*TORCHWARD, "drill", *arguments, cwd=jobs.folder)


def files(jobs):
    return {name: (jobs.folder / name).read_bytes() for name in os.listdir(jobs.folder)}


def test_drill_resumes_a_job_and_leaves_its_files_alone(jobs):
    command = shlex.join(jobs.script(TRAINS.format(offset=0)))
    for name in ("old.txt", "log.txt", "model.pt"):
        (jobs.folder / name).write_text("precious")
    before = files(jobs)
    result = drill(jobs, "--", "bash", "-c", f"{command}; touch went-on")
    assert "this job resumes: 3 replayed steps match the first run exactly" in result.stderr
    assert "A snapshot is " in result.stderr
    assert (result.returncode, files(jobs)) == (0, before)


def test_drill_fails_for_a_job_that_depends_on_state_outside_it(jobs):
    (jobs.folder / "old.txt").touch()
    result = drill(jobs, "--", *jobs.script(TRAINS.format(offset="torch.tensor(list(os.urandom(4)))")))
    assert "this job does not resume: the replayed steps do not match" in result.stderr
    assert result.returncode == 1


def test_drill_says_how_far_a_job_without_training_got(jobs):
    result = drill(jobs, "--", sys.executable, "-c", "exit(3)")
    assert (result.returncode, "exited with code 3 before a training loop was found" in result.stderr) == (1, True)
    result = drill(jobs, "--timeout", "0.2s", "--", "sleep", "200")
    assert (result.returncode, "give --timeout" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    "ending", ["pass", "1 / 0", "os.kill(os.getpid(), 9)", "os.kill(os.getppid(), 15); time.sleep(200)"]
)
def test_drill_leaves_no_new_file_however_the_job_ends(jobs, ending):
    command = jobs.script(f"os.makedirs('out/logs'); open('out/logs/new', 'w').close(); print('made'); {ending}")
    result = drill(jobs, "--", command[0], "-u", command[1])
    assert (result.returncode in (1, 143), result.stdout, os.listdir(jobs.folder)) == (True, "made\n", ["job.py"])
