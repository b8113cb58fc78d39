import os
import signal
import time

import psutil
import pytest

from tests.supervisor.jobs import alive, finish, has_noted, wait_until

COUNTS_SIGNALS = """
    count = []
    signal.signal({number}, lambda *_: count.append(1))
    print("ready", flush=True)
    while not count:
        time.sleep(0.05)
    time.sleep(1)
    print(len(count))
"""

# Prints the number of each signal as it arrives.
ECHOES_SIGNALS = """
    catchable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    signal.pthread_sigmask(signal.SIG_BLOCK, catchable)
    print("ready", flush=True)
    while True:
        print(int(signal.sigwait(catchable)), flush=True)
"""

SAVES_WHEN_ALLOWED = """
    def save(*_):
        print("stopping", flush=True)
        print("saving", file=sys.stderr)
        while not os.path.exists("go"):
            time.sleep(0.05)
        open("saved", "w").close()
        sys.exit()

    signal.signal(signal.SIGTERM, save)
    print(os.getpid(), flush=True)
    time.sleep(600)
"""

SLOW_SAVE = """
    import torch

    class Slow:
        def __reduce__(self):
            print("saving", flush=True)
            while not os.path.exists("go"):
                time.sleep(0.05)
            return dict, ()

    torch.save({"slow": Slow()}, "model.pt")
    time.sleep(600)
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to run", "to the group"])
def test_every_catchable_signal_reaches_the_job_once(jobs, send):
    process = jobs.start(ECHOES_SIGNALS)
    numbers = sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGRTMAX})
    if send is os.killpg:
        numbers.remove(signal.SIGPIPE)
    # SIGCONT has to be through before SIGTSTP is sent, since the kernel then discards a pending one.
    checked = {signal.Signals[f"SIG{name}"] for name in ("INT", "TERM", "USR1", "HUP", "CONT", "TSTP", "RTMIN")}
    for number in numbers:
        send(process.pid, number)
        assert int(process.stdout.readline()) == number
        if number in checked:
            os.kill(process.pid, signal.SIGRTMAX)  # A second copy would arrive before this does.
            assert int(process.stdout.readline()) == signal.SIGRTMAX
    assert process.poll() is None


def test_stop_signal_for_run_alone_suspends_the_job_until_sigcont(jobs):
    process = jobs.start("print(os.getpid(), flush=True); time.sleep(600)", own_session=False)
    both = psutil.Process(process.pid), psutil.Process(int(process.ready))
    process.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(one.status() == psutil.STATUS_STOPPED for one in both))
    process.send_signal(signal.SIGCONT)
    wait_until(lambda: all(one.status() != psutil.STATUS_STOPPED for one in both))
    process.terminate()
    assert finish(process).returncode == 143


@pytest.mark.parametrize("number", [signal.SIGALRM, signal.SIGRTMIN + 3])
def test_job_that_dies_of_any_signal_was_stopped_from_outside(jobs, number):
    process = jobs.start("print('ready', flush=True); time.sleep(600)", "--restarts", 3)
    process.send_signal(number)
    assert finish(process).returncode == 128 + number
    assert (jobs.answer[0], len(jobs.report["attempts"])) == ("preempted", 1)


def test_signal_that_was_ignored_at_the_start_reaches_a_job_that_handles_it(jobs):
    script = jobs.script("""
        print(signal.getsignal(signal.SIGCHLD).name, signal.pthread_sigmask(signal.SIG_BLOCK, ()), flush=True)
        signal.signal(signal.SIGHUP, lambda *_: sys.exit(5))
        print(flush=True)
        time.sleep(600)
    """)
    process = jobs.start(script, ignored=[signal.SIGHUP, signal.SIGCHLD])
    process.stdout.readline()
    process.send_signal(signal.SIGHUP)
    assert (process.ready, finish(process).returncode) == ("SIG_IGN set()\n", 5)


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; echo never', "sh"]], ids=["direct", "under a wrapper"])
def test_job_that_was_asked_to_stop_is_never_killed_without_grace(jobs, wrapper):
    process = jobs.start([*wrapper, *jobs.script(SAVES_WHEN_ALLOWED)], clock_speed=1000)
    process.terminate()
    assert process.stdout.readline() == "stopping\n"
    time.sleep(3)  # 50 minutes on the clock of `run`.
    assert process.poll() is None
    (jobs.folder / "go").touch()
    finish(process)
    assert (jobs.folder / "saved").exists()


def test_hung_job_that_ignores_sigterm_is_killed_after_30_seconds(jobs):
    job = "signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(600)"
    result = finish(jobs.start(job, "--hang-timeout", "40s", clock_speed=20))
    assert result.returncode == 137
    assert "has not ended within --grace (30" in result.stderr


def test_ctrl_c_is_no_failure_and_no_reason_to_restart(jobs):
    process = jobs.start("print('ready', flush=True); time.sleep(600)", "--restarts", 3, "--notify", "touch notified")
    os.killpg(process.pid, signal.SIGINT)
    result = finish(process)
    assert result.returncode == 130
    assert result.stderr.endswith("KeyboardInterrupt\n")
    assert (len(jobs.report["attempts"]), jobs.report["findings"]) == (1, [])
    assert not (jobs.folder / "notified").exists()


def test_sigterm_is_a_preemption_and_no_reason_to_restart(jobs):
    process = jobs.start("print('ready', flush=True); time.sleep(600)", "--restarts", 3)
    process.terminate()
    assert finish(process).returncode == 143
    assert jobs.answer == ("preempted", "certain", "error")
    assert len(jobs.report["attempts"]) == 1


@pytest.mark.parametrize(
    ("ending", "confidence"),
    [("os.kill(os.getpid(), 15)", "likely"), ("sys.exit(143)", "likely"), ("sys.exit(129)", "possible")],
)
def test_preemption_is_not_certain_unless_run_got_the_signal(jobs, ending, confidence):
    jobs.run(ending)
    assert jobs.answer == ("preempted", confidence, "error")


def test_job_whose_reader_has_gone_ends_without_a_word(jobs):
    result = jobs.run(["sh", "-c", "kill -PIPE $$"])
    assert (result.returncode, result.stderr) == (141, "")


def test_exit_0_after_a_preemption_gets_a_warning(jobs):
    process = jobs.start("signal.signal(15, lambda *_: sys.exit()); print('ready', flush=True); time.sleep(600)")
    process.terminate()
    result = finish(process)
    assert result.returncode == 0
    assert "may not have finished" in result.stderr
    assert jobs.answer == ("preempted", "likely", "warning")


def test_save_in_progress_finishes_before_sigterm_is_delivered(jobs):
    process = jobs.start(SLOW_SAVE, "--grace", "5m")
    process.terminate()
    wait_until(lambda: has_noted(jobs.folder, "signal"))
    (jobs.folder / "go").touch()
    assert finish(process).returncode == 143
    assert (jobs.folder / "model.pt").exists()


def test_save_gets_no_more_than_the_grace(jobs):
    process = jobs.start(SLOW_SAVE, "--grace", "1s")
    process.terminate()
    assert finish(process).returncode == 143
    assert not (jobs.folder / "model.pt").exists()


def test_job_that_ignores_sigterm_is_killed_with_all_its_processes(jobs):
    job = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
        time.sleep(600)
    """
    process = jobs.start(job, "--grace", "1s")
    process.terminate()
    assert finish(process).returncode == 137
    assert not alive(process.ready)
    assert [finding["cause"] for finding in jobs.report["findings"]] == ["preempted"]


def test_job_that_handles_sigusr1_may_go_on_past_the_grace(jobs):
    process = jobs.start(COUNTS_SIGNALS.format(number=int(signal.SIGUSR1)), "--grace", "0.1s")
    process.send_signal(signal.SIGUSR1)
    assert finish(process).returncode == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_reaches_a_script_whose_wrapper_dies_of_it(jobs, number):
    script = jobs.script(COUNTS_SIGNALS.format(number=int(number)))
    process = jobs.start(["sh", "-c", '"$@"; echo never', "sh", *script])
    process.send_signal(number)
    result = finish(process)
    assert (result.returncode, result.stdout) == (128 + number, "1\n")


FOLDER_SAVE_ON_A_FULL_DISK = """
    import torch
    from torchward.guard.saves import folders

    os.mkdir("disk/step_1")
    with folders.saving("disk/step_1"):
        torch.save(torch.zeros(100_000), "disk/step_1/model.pt")
        print("saving", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.05)
        torch.save(1, "disk/step_1/optimizer.pt")
    time.sleep(600)
"""


def test_save_that_has_waited_for_space_still_finishes_before_sigterm(jobs, mounts):
    disk = mounts.tmpfs(jobs.folder / "disk", "size=600k")
    (disk / "filler").write_bytes(bytes(500_000))
    options = "--grace", "5m", "--wait-for-space", "5m", "--notify", "rm -f disk/filler"
    process = jobs.start(FOLDER_SAVE_ON_A_FULL_DISK, *options, mounts=mounts)
    process.terminate()
    wait_until(lambda: has_noted(jobs.folder, "signal"))
    (jobs.folder / "go").touch()
    assert finish(process).returncode == 143
    assert sorted(os.listdir(disk / "step_1")) == ["model.pt", "optimizer.pt"]


def test_sigterm_does_not_wait_for_a_save_that_waits_for_space(jobs, mounts):
    mounts.tmpfs(jobs.folder / "disk", "size=64k")
    job = "import torch; print(flush=True); torch.save(torch.zeros(100_000), 'disk/model.pt')"
    process = jobs.start(job, "--grace", "1h", "--wait-for-space", "1h", mounts=mounts)
    wait_until(lambda: has_noted(jobs.folder, "finding"))
    process.terminate()
    assert finish(process).returncode == 143
