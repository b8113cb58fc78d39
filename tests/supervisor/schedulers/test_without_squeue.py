"""A container under Slurm has Slurm's variables and none of its commands. tests/platforms has the real cluster."""

import os
import time

import pytest

READY = """
from torchward.record import channel, events

def save(number, frame):
    channel.send(events.StopSignalSeen(number))
    channel.send(events.StepSaved(9, 0.1, True))
    sys.exit(0)

signal.signal(signal.SIGTERM, save)
channel.send(events.SavesOnRequest(True, 1.0, 0, 1))
time.sleep({seconds})
"""


def run_in_container(jobs, source, *options, left=None):
    end = {} if left is None else {"SLURM_JOB_END_TIME": str(int(time.time() + left))}
    return jobs.run(source, *options, env={**os.environ, "PATH": str(jobs.folder), "SLURM_JOB_ID": "7", **end})


def test_the_deadline_comes_from_the_environment_and_the_stopped_job_does_not_exit_0(jobs):
    done = run_in_container(jobs, READY.format(seconds=200), "--requeue", left=3)
    assert done.returncode == 143
    assert jobs.report["stopped"] == {"reason": "time limit", "requeued": False}
    assert "not requeuing: Slurm cannot be reached from here (squeue: No such file" in done.stderr


def test_a_job_that_cannot_save_is_not_stopped_early(jobs):
    assert run_in_container(jobs, "time.sleep(1)", "--stop-before", "1m", left=0).returncode == 0


@pytest.mark.parametrize("left", [None, -86400])
def test_an_unknown_or_stale_deadline_is_a_warning_and_the_job_runs(jobs, left):
    done = run_in_container(jobs, READY.format(seconds=1), left=left)
    assert done.returncode == 0
    assert "cannot be saved ahead of a time limit" in done.stderr


def test_requeue_outside_slurm_is_a_warning_and_the_job_runs(jobs):
    done = jobs.run("print('done')", "--requeue")
    assert (done.returncode, done.stdout) == (0, "done\n")
    assert "--requeue does nothing here" in done.stderr
