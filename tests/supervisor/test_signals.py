import os
import signal

import pytest

from tests.supervisor.jobs import alive, finish, has_noted, wait_until

COUNTS_SIGNALS = """
    count = []
    signal.signal({number}, lambda *_: count.append(1))
    print("ready", flush=True)
    while not count:
        time.sleep(0.05)
    time.sleep(2)
    print(len(count))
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
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_signal_reaches_the_job_once(jobs, send, number):
    process = jobs.start(COUNTS_SIGNALS.format(number=int(number)))
    send(process.pid, number)
    result = finish(process)
    assert (result.returncode, result.stdout) == (0, "1\n")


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


def test_failed_job_leaves_no_process_but_a_detached_daemon(jobs):
    job = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        quiet = dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        print(*(subprocess.Popen(["sleep", "600"], start_new_session=new, **quiet).pid for new in (False, True)))
        sys.exit(1)
    """
    child, daemon = jobs.run(job).stdout.split()
    states = alive(child), alive(daemon)
    os.kill(int(daemon), signal.SIGKILL)
    assert states == (False, True)


FOLDER_SAVE_ON_A_FULL_DISK = """
    import torch
    from torchward.guard.saves import folders

    with folders.saving("disk/step_1", make=True):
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
