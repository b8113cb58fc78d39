"""How a job that is told to stop ends: its exit code, the reason that is given, and the time that torchrun allows."""

import os
import shlex
import signal
import sys

import pytest

from tests.supervisor.jobs import finish

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
TRAIN = """
import torch

{handlers}
arrived, wakeup = os.pipe2(os.O_NONBLOCK)
signal.set_wakeup_fd(wakeup)
os.set_blocking(arrived, True)
weight = torch.zeros(1, requires_grad=True)
for step in {steps}:
    (weight - 1).square().sum().backward()
    if step == 8:
        print(os.getpid(), flush=True)
        while not os.path.exists("signalled"):
            time.sleep(0.05)
        os.read(arrived, 1)  # `run` may not have passed the signal on yet.
        time.sleep({seconds})
print("finished")
"""
CHECKPOINTS = "__import__('torchward').Checkpoints('ckpt').steps({'weight': weight}, total=40)"
TWO_HANDLERS = """
signal.signal(signal.SIGUSR1, lambda *_: None)
signal.signal(signal.SIGUSR2, lambda *_: sys.exit("requeued"))
"""


def training(handlers="", steps="range(40)", seconds=0):
    return TRAIN.format(handlers=handlers, steps=steps, seconds=seconds)


def signal_and_finish(jobs, process, *numbers, pid=None):
    for number in numbers:
        os.kill(pid or int(process.ready), number)
    (jobs.folder / "signalled").touch()
    return finish(process)


def test_sighup_is_a_closed_terminal(jobs):
    process = jobs.start("print(flush=True); time.sleep(200)")
    process.send_signal(signal.SIGHUP)
    assert "the terminal was closed" in finish(process).stderr
    assert jobs.report["stopped"] == {"reason": "terminal closed", "requeued": False}


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "options"), [("range(40)", ["--resume", "state"]), (CHECKPOINTS, [])])
def test_a_second_signal_reaches_its_handler_after_the_save(jobs, steps, options):
    """submitit, for one, ignores a preemption's first signal and requeues on its second."""
    done = signal_and_finish(jobs, jobs.start(training(TWO_HANDLERS, steps), *options), signal.SIGUSR1, signal.SIGUSR2)
    assert "requeued" in done.stderr
    assert list(jobs.folder.glob("*/step-000000*.pt"))


@pytest.mark.slow
def test_a_job_that_handles_sigusr1_and_trains_to_its_end_exits_0(jobs):
    process = jobs.start(training("signal.signal(signal.SIGUSR1, lambda *_: None)"), "--resume", "state")
    done = signal_and_finish(jobs, process, signal.SIGUSR1, pid=process.pid)
    assert (done.returncode, done.stdout) == (0, "finished\n")


@pytest.mark.slow
def test_a_step_that_outlasts_torchruns_30_seconds_is_saved(jobs):
    process = jobs.start([*TORCHRUN, jobs.script(training(steps=CHECKPOINTS, seconds=33))[1]])
    assert "step 8 is saved" in signal_and_finish(jobs, process, signal.SIGTERM, pid=process.pid).stderr


@pytest.mark.slow
def test_a_rank_that_ignores_sigterm_and_saves_nothing_is_still_killed(jobs):
    script = jobs.script("signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(3600)")[1]
    process = jobs.start([*TORCHRUN, script], clock_speed=10)
    process.terminate()
    assert "killing the ranks" in finish(process).stderr


@pytest.mark.slow
def test_sigterm_to_a_shell_around_torchrun_is_certain(jobs):
    script = jobs.script("print(flush=True); time.sleep(200)")[1]
    process = jobs.start(["bash", "-c", f"{shlex.join([*TORCHRUN, script])}; echo next"])
    process.terminate()
    finish(process)
    assert jobs.answer == ("preempted", "certain", "error")
