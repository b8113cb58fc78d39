"""What `run` advises after real failures."""

import shlex
import signal

import pytest

from tests.supervisor.jobs import finish

SAVES_UNTIL_FULL = """
import torch
for step in range(9):
    torch.save({"model": torch.nn.Linear(250, 250).state_dict()}, f"disk/model_{step}.pt")
"""
FILLS_THE_DISK = 'with open("disk/samples.txt", "wb") as file: file.write(bytes(2 << 20))'
WAITS = "print(flush=True); time.sleep(600)"


def advice(jobs):
    return "\n".join(f"{fix['text']} {fix['command'] or ''}" for fix in jobs.report["findings"][0]["fixes"])


@pytest.mark.slow
def test_the_printed_command_is_the_runs_own_and_gets_past_the_full_disk(jobs, mounts, tmp_path):
    mounts.tmpfs(tmp_path / "disk", "size=1m")
    assert jobs.shell('"$@"', SAVES_UNTIL_FULL, mounts=mounts).returncode == 1
    assert f"Free at least 253 kB on {tmp_path}/disk, for example by moving the oldest" in advice(jobs)
    assert "resume from disk/model_4.pt, once it is moved back" in advice(jobs).replace(f"{tmp_path}/", "")
    [command] = [fix["command"] for fix in jobs.report["findings"][0]["fixes"] if "--spill-dir" in fix["text"]]
    words = shlex.split(command)
    assert words[-3:] == ["--", *jobs.script(SAVES_UNTIL_FULL)]
    spill = words[words.index("--spill-dir") + 1]
    assert spill.startswith(str(tmp_path))
    result = jobs.shell('"$@"', SAVES_UNTIL_FULL, "--spill-dir", spill, mounts=mounts)
    assert result.returncode == 0 and "--spill-dir" not in result.stderr


def test_an_error_without_a_path_gets_the_disk_that_is_full_and_no_advice_about_checkpoints(jobs, mounts, tmp_path):
    mounts.tmpfs(tmp_path / "disk", "size=1m")
    jobs.shell('HOME=$PWD/disk "$@"', FILLS_THE_DISK, mounts=mounts)
    assert f"df -h {tmp_path}/disk;" in advice(jobs)
    assert not [word for word in ("checkpoint", "--spill-dir", "TMPDIR", "ocker") if word in advice(jobs)]


def test_a_job_that_never_saved_is_not_told_to_resume_from_a_checkpoint(jobs):
    process = jobs.start(WAITS)
    process.send_signal(signal.SIGTERM)
    finish(process)
    assert "checkpoint" not in advice(jobs)
    assert f"--resume state -- {shlex.join(jobs.script(WAITS))}" in advice(jobs)


def test_a_secret_of_the_command_is_masked_in_what_the_job_is_told(jobs):
    job = jobs.script('print(os.environ["_TORCHWARD_THIS_RUN"])')
    said = jobs.run([*job, "--api-key", "0123456789abcdef"]).stdout
    assert "job.py" in said and "0123456789abcdef" not in said


def test_a_limit_on_memory_is_the_first_thing_to_lift(jobs):
    jobs.shell('ulimit -Sv 4000000; "$@"', "bytearray(1 << 33)")
    assert advice(jobs).startswith("`ulimit -v` allows each process only 4.1 GB")


SAVES_AND_DIES = """
import torch
torch.save({"model": torch.nn.Linear(2, 2).state_dict()}, "last.pt")
if os.path.exists("restarted"):
    os.kill(os.getppid(), signal.SIGTERM)
    time.sleep(600)
open("restarted", "w").close()
raise OSError(5, os.strerror(5))
"""


@pytest.mark.slow
def test_the_checkpoint_is_named_after_a_stop_but_not_before_a_restart_that_will_not_use_it(jobs):
    before, after = jobs.run(SAVES_AND_DIES, "--restarts", 1).stderr.split("restart 1 of 1")
    assert "storage-io-error" in before and "resume from" not in before
    assert f"resume from the last good checkpoint, which verifies: {jobs.folder}/last.pt" in after


@pytest.mark.slow
def test_a_job_that_loads_a_cut_checkpoint_is_told_of_checkpoint_dir(jobs):
    jobs.run("""
        import torch
        os.mkdir("ckpt")
        for step in (1, 2):
            torch.save(torch.zeros(9999), f"ckpt/step_{step}.pt")
        os.truncate("ckpt/step_2.pt", 999)
        torch.load("ckpt/step_2.pt")
    """)
    assert "torchward run --record" in advice(jobs) and "--checkpoint-dir ckpt -- " in advice(jobs)
