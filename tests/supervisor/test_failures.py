"""What `run` says of a failed job."""

import json
import os
import random
import re
import signal

import pytest
import torch

from tests.supervisor.jobs import finish

SPAWNED = """
    import torch
    import torch.multiprocessing as mp

    def train(rank, folder):
        for epoch in range(9):
            if rank == 0:
                torch.save({"weight": torch.full((250_000,), float(epoch))}, f"{folder}/model_{epoch}.pt")
        time.sleep(600)

    if __name__ == "__main__":
        mp.spawn(train, args=("disk",), nprocs=2)
"""

FAILS_TO_SAVE = """
    import resource, torch
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    try:
        torch.save(torch.zeros(99_000), "model.pt")
    except RuntimeError:
        pass
"""


def test_spawned_job_that_fills_its_disk_ends_with_the_cause_and_the_last_good_checkpoint(jobs, mounts):
    disk = mounts.tmpfs(jobs.folder / "disk", "size=3700k")
    result = mounts.run(*jobs.command(SPAWNED), cwd=jobs.folder)
    assert result.returncode == 1
    last_word = result.stderr.rpartition("torchward: disk-full (certain)")[2]
    assert "No space left on device" in last_word and "disk/model_3.pt" in last_word
    assert re.search(r"needs 1\.0 MB .* \d+ kB .* free", last_word)
    assert last_word.rstrip().endswith("disk/model_2.pt")
    assert sorted(os.listdir(disk)) == ["model_0.pt", "model_1.pt", "model_2.pt"]
    assert (jobs.answer, jobs.report["exit_code"]) == (("disk-full", "certain", "error"), 1)


def test_report_and_last_word_survive_on_the_disk_that_the_job_filled(jobs, mounts):
    disk = mounts.tmpfs(jobs.folder / "disk", "size=2m")
    job = jobs.script("with open('disk/data', 'wb', buffering=0) as file:\n    while True: file.write(bytes(4096))")
    command = jobs.command(job, "--record", "disk/record")
    assert mounts.run("sh", "-c", '"$@" >disk/log 2>&1', "sh", *command, cwd=jobs.folder).returncode == 1
    assert json.loads((disk / "record" / "report.json").read_text())["findings"][0]["cause"] == "disk-full"
    assert "torchward: disk-full" in (disk / "log").read_text()


def test_crash_is_named_as_a_shell_would(jobs):
    result = jobs.run("os.abort()")
    assert (result.returncode, [found["cause"] for found in jobs.report["findings"]]) == (134, ["native-crash"])
    assert "SIGABRT" in result.stderr


def test_exit_0_after_a_failed_save_gets_a_warning(jobs):
    result = jobs.run(FAILS_TO_SAVE)
    assert result.returncode == 0
    assert "exited 0, but 1 save had failed" in result.stderr
    assert jobs.answer == ("file-too-large", "certain", "warning")


def test_failed_save_that_was_made_up_for_gets_no_warning(jobs):
    result = jobs.run(FAILS_TO_SAVE + "    torch.save(torch.zeros(9), 'model.pt')")
    assert (result.returncode, jobs.report["findings"]) == (0, [])


def test_failed_save_that_the_job_survived_is_not_blamed_for_a_later_bug(jobs):
    jobs.run(FAILS_TO_SAVE + "    1 / 0")
    assert [(f["cause"], f["severity"]) for f in jobs.report["findings"]] == [("file-too-large", "warning")]
    assert "ZeroDivisionError" in jobs.report["exception"].values()


def test_failed_save_is_the_cause_when_the_job_gives_up_in_its_own_words(jobs):
    jobs.run(FAILS_TO_SAVE + "    sys.exit('could not save')")
    assert jobs.answer == ("file-too-large", "certain", "error")


@pytest.mark.parametrize(
    ("number", "seed"), [(signal.SIGKILL, 1), (signal.SIGKILL, 2), (signal.SIGINT, 3), (signal.SIGINT, 4)]
)
def test_kill_during_an_overwrite_leaves_a_checkpoint_that_loads(jobs, number, seed):
    job = f"""
        import threading, torch
        os.mkdir("ckpt")
        for step in range(10**6):
            torch.save([torch.full((100_000,), step) for _ in range(20)], "ckpt/model.pt")
            if step == 0:
                print("saved", flush=True)
                threading.Timer({random.Random(seed).random()}, os.killpg, (0, {int(number)})).start()
    """
    process = jobs.start(job)
    assert finish(process).returncode in (-number, 128 + number)
    assert len(torch.stack(torch.load(jobs.folder / "ckpt" / "model.pt")).unique()) == 1
    jobs.run("import torch; torch.save(1, 'ckpt/next.pt')")
    assert sorted(os.listdir(jobs.folder / "ckpt")) == ["model.pt", "next.pt"]
