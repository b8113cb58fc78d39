"""Which processes `run` ends after the job has failed or been stopped, and which it leaves running."""

import os
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from tests.supervisor.jobs import alive, finish

# `started(name, ...)` starts a process that outlives the job, and `mark(name)` leaves this one's pid in `pids/name`.
PRELUDE = """
    def mark(name, pid=None):
        with open(f"{name}.tmp", "w") as file:
            file.write(str(pid or os.getpid()))
        os.rename(f"{name}.tmp", f"pids/{name}")

    def started(name, *command, **options):
        mark(name, subprocess.Popen(command, **options).pid)

    def stay(name):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        mark(name)
        time.sleep(600)

    def await_marks(*names):
        while not set(names) <= set(os.listdir("pids")):
            time.sleep(0.05)
"""


@pytest.fixture
def survivors(jobs):
    """Returns the names of the marked processes that are alive, and kills them after the test."""
    (folder := jobs.folder / "pids").mkdir()
    found = {}

    def names():
        found.update(
            {path.name: psutil.Process(int(pid)) for path in folder.iterdir() if alive(pid := path.read_text())}
        )
        return set(found)

    yield names
    names()
    for process in found.values():
        with suppress(psutil.Error):
            process.kill()


def run_to_log(jobs, job, launcher=""):
    code = jobs.shell(f'{launcher} "$@" > log 2>&1', job).returncode
    return code, (jobs.folder / "log").read_text()


@pytest.mark.parametrize("launcher", ["", "nohup"])
def test_failed_job_loses_its_workers_and_keeps_its_other_programs(jobs, survivors, launcher):
    job = """
    import multiprocessing as mp

    if sys.argv[1:] == ["upload"]:
        mp.get_context("fork").Process(target=stay, args=["worker of the upload"]).start()
        time.sleep(600)
    elif __name__ == "__main__":
        for method in "fork", "spawn", "forkserver":
            mp.get_context(method).Process(target=stay, args=[method]).start()
        started("nohup", "nohup", "sleep", "600")
        started("plain", "sleep", "600")
        started("daemon", "sleep", "600", start_new_session=True)
        started("upload", sys.executable, __file__, "upload")
        os.system("(sleep 600 & echo $! > pids/sleep; wait) & echo $! > pids/subshell")
        if not os.fork():
            os.setsid()
            stay("forked daemon")
        await_marks("fork", "spawn", "forkserver", "worker of the upload", "forked daemon", "sleep")
        os._exit(1)
    """
    code, log = run_to_log(jobs, PRELUDE + job, launcher)
    others = {"nohup", "plain", "daemon", "upload", "worker of the upload", "subshell", "sleep", "forked daemon"}
    assert (code, survivors()) == (1, others)
    assert "ended the ranks and workers that the job left running" in log
    assert (jobs.folder / "pids" / "fork").read_text() in log


def test_ranks_of_a_killed_torchrun_are_ended_but_not_the_upload_that_one_started(jobs, survivors):
    job = """
    import torch

    if sys.argv[1:] == ["upload"]:
        stay("upload")
    rank = str(10 + int(os.environ["RANK"]))  # As when a script sets the variable itself.
    started(f"copy {rank}", sys.executable, "-c", "import time; time.sleep(600)", env={**os.environ, "RANK": rank})
    if os.environ["RANK"] == "0":
        subprocess.Popen([sys.executable, __file__, "upload"], start_new_session=True)
        await_marks("upload", "rank 1")
        mark("rank 0")
        os.kill(os.getppid(), signal.SIGKILL)
    stay("rank " + os.environ["RANK"])
    """
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    code, _ = run_to_log(jobs, [*torchrun, "--nproc-per-node", 2, jobs.script(PRELUDE + job)[1]])
    assert (code, survivors()) == (137, {"upload", "copy 10", "copy 11"})


def test_ranks_of_a_shell_script_are_known_by_their_variables_or_their_process_group(jobs, survivors):
    job = """
    if sys.argv[1] == "gloo":
        import torch.distributed as dist
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    stay(sys.argv[1])
    """
    jobs.script(PRELUDE + job)
    script = """
        export GLOO_SOCKET_IFNAME=lo
        RANK=0 "$0" job.py first & RANK=1 "$0" job.py second & "$0" job.py gloo & "$0" job.py other &
        until [ "$(ls pids | wc -l)" = 4 ]; do sleep 0.1; done
        exit 3
    """
    code, _ = run_to_log(jobs, ["sh", "-c", script, sys.executable])
    assert (code, survivors()) == (3, {"other"})


def test_upload_that_the_job_starts_on_sigterm_goes_on(jobs, survivors):
    job = """
    def stop(*_):
        started("upload", "sleep", "600", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        sys.exit(143)

    signal.signal(signal.SIGTERM, stop)
    started("earlier", "sleep", "600")
    print(flush=True)
    time.sleep(600)
    """
    process = jobs.start(PRELUDE + job)
    process.terminate()
    assert (finish(process).returncode, survivors()) == (143, {"upload"})


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGINT])
def test_daemon_goes_on_when_the_job_fails_after_handling_a_signal(jobs, survivors, number):
    job = f"""
    signal.signal({int(number)}, lambda *_: sys.exit(1))
    started("daemon", "sleep", "600", start_new_session=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    print(flush=True)
    time.sleep(600)
    """
    process = jobs.start(PRELUDE + job)
    os.killpg(process.pid, number)
    assert (finish(process).returncode, survivors()) == (1, {"daemon"})


def test_restarted_job_that_hangs_does_not_end_the_upload_of_an_earlier_attempt(jobs, survivors):
    job = """
    if not os.listdir("pids"):
        started("upload", "sleep", "600", stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(600)
    """
    jobs.run(PRELUDE + job, "--restarts", 1, "--hang-timeout", "2s")
    assert (jobs.answer[0], survivors()) == ("hang", {"upload"})


def test_ctrl_c_does_not_wait_for_a_background_program_that_ignores_it(jobs, survivors):
    process = jobs.start(["sh", "-c", "sleep 600 >&- 2>&- & echo $! > pids/background; echo; exec sleep 600"])
    os.killpg(process.pid, signal.SIGINT)
    assert (finish(process).returncode, survivors()) == (130, {"background"})
