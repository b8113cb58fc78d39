import json
import shlex

from tests.supervisor.jobs import finish
from torchward.findings import Finding
from torchward.supervisor.restarts import (
    LONGEST_PAUSE_SECONDS,
    FailedAttempt,
    pause_before_restart,
    reason_not_to_restart,
)

PORT_IS_TAKEN = """
    import socket
    taken = socket.create_server(("127.0.0.1", 0))
    import torch.distributed as dist
    if not os.path.exists("tried"):
        open("tried", "w").close()
        dist.TCPStore("127.0.0.1", taken.getsockname()[1], is_master=True)
"""
KILLED = "os.kill(os.getpid(), signal.SIGKILL)"


def failure(cause, *, saved=False):
    return FailedAttempt([Finding(cause, "likely", "error", "")], stopped=False, saved=saved, ordinary_bug=False)


def test_passing_fault_is_cured_by_a_restart(jobs):
    result = jobs.run(PORT_IS_TAKEN, "--restarts", 2, "--notify", "cat >> notified")
    assert result.returncode == 0
    first, second = jobs.report["attempts"]
    assert (first["findings"][0]["cause"], second["exit_code"]) == ("address-in-use", 0)
    notified = json.loads((jobs.folder / "notified").read_text())
    assert (notified["findings"][0]["cause"], notified["restarting"]) == ("address-in-use", True)


def test_ordinary_bug_is_not_restarted(jobs):
    result = jobs.run("{}['lr']", "--restarts", 3)
    assert "not restarting" in result.stderr
    assert (result.returncode, len(jobs.report["attempts"]), jobs.report["findings"]) == (1, 1, [])
    assert "KeyError" in jobs.report["exception"].values()


def test_cancel_that_only_the_log_shows_is_not_restarted(jobs):
    jobs.run("sys.exit('slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-05T10:00:00 ***')", "--restarts", 3)
    assert (jobs.answer[0], len(jobs.report["attempts"])) == ("preempted", 1)


def test_same_failure_without_a_new_checkpoint_ends_the_restarts(jobs):
    assert jobs.run(KILLED, "--restarts", 9).returncode == 137
    assert len(jobs.report["attempts"]) == 2
    assert jobs.answer[1] == "possible", "memory was ample, so this is no OOM kill"


def test_restarts_go_on_while_the_job_gets_further(jobs):
    job = f"import torch; os.makedirs('ckpt', exist_ok=True); torch.save(time.time(), 'ckpt/last.pt'); {KILLED}"
    result = jobs.run(job, "--restarts", 2, "--checkpoint-dir", "ckpt")
    assert "--restarts 2 is used up" in result.stderr
    assert len(jobs.report["attempts"]) == 3


def test_signal_during_the_pause_ends_the_run(jobs):
    process = jobs.start(
        f"print('ready', flush=True); time.sleep(600 * os.path.exists('tried')); open('tried', 'w'); {KILLED}",
        "--restarts",
        9,
    )
    while "restart 1 of 9" not in process.stderr.readline():
        assert process.poll() is None
    process.terminate()
    assert finish(process).returncode == 143


def test_only_causes_that_a_restart_helps_are_restarted():
    assert reason_not_to_restart([failure("network-fault")]) is None
    assert reason_not_to_restart([failure("network-fault"), failure("hang")]) is None
    assert "state-dict-mismatch" in reason_not_to_restart([failure("state-dict-mismatch", saved=True)])


def test_pause_doubles_up_to_a_limit():
    pauses = [pause_before_restart([failure("hang")] * number) for number in (1, 2, 3, 5000)]
    assert pauses == [1, 2, 4, LONGEST_PAUSE_SECONDS]


def test_pause_starts_over_after_an_attempt_that_saved():
    earlier = [*[failure("hang")] * 9, failure("hang", saved=True)]
    assert [pause_before_restart(earlier + [failure("hang")] * more) for more in (0, 1, 2)] == [1, 2, 4]


def test_notify_reads_the_jobs_words_as_data_and_without_secrets(jobs):
    job = """raise OSError(28, "No space left on device", "$(touch hacked) token=hf_" + "a" * 30)"""
    result = jobs.run(job, "--notify", f"cat > {shlex.quote('my file')}; exit 9")
    text = (jobs.folder / "my file").read_text()
    assert json.loads(text)["findings"][0]["cause"] == "disk-full"
    assert "a" * 30 not in text
    assert not (jobs.folder / "hacked").exists()
    assert result.returncode == 1
    assert "the --notify command failed with exit code 9" in result.stderr
    assert result.stderr.index("--notify command") < result.stderr.index("torchward: disk-full")
