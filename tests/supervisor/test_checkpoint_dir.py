import os
import shlex
import subprocess
import sys

import pytest
import torch

import torchward
from tests.support.processes import run
from torchward.storage import locations, remote

LISTS = "print(*sorted(os.listdir('my ckpt')))"
OPTION = ("--checkpoint-dir", "my ckpt")


@pytest.fixture
def folder(jobs):
    folder = jobs.folder / "my ckpt"
    folder.mkdir()
    return folder


def save(path, *, cut=False):
    torch.save({"weight": torch.arange(5000)}, path)
    if cut:
        os.truncate(path, 9000)
    os.utime(path, (1e9, 1e9))
    return path.read_bytes()


def test_only_damaged_checkpoints_newer_than_the_good_one_are_set_aside_and_can_be_put_back(jobs, folder):
    save(folder / "step_1.pt", cut=True)
    save(folder / "step_2.pt")
    cut = save(folder / "step_10.pt", cut=True)
    (folder / "notes.txt").touch()
    result = jobs.run(LISTS, *OPTION)
    assert (result.returncode, result.stdout) == (0, "notes.txt step_1.pt step_2.pt\n")
    undo = next(line.partition("to undo that: ")[2] for line in result.stderr.splitlines() if "to undo" in line)
    subprocess.run(shlex.split(undo), cwd=jobs.folder, check=True)
    assert (folder / "step_10.pt").read_bytes() == cut


def test_job_does_not_start_over_when_no_checkpoint_is_good(jobs, folder):
    save(folder / "step_1.pt", cut=True)
    result = jobs.run(LISTS, *OPTION)
    assert (result.returncode, result.stdout, os.listdir(folder)) == (125, "", ["step_1.pt"])
    assert (jobs.answer[0], jobs.report["attempts"]) == ("checkpoint-truncated", [])


def test_job_may_start_over_if_this_run_began_with_no_checkpoint(jobs):
    job = f"""
        if not os.path.exists("my ckpt"):
            os.mkdir("my ckpt")
            open("my ckpt/step_1.pt", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        {LISTS}
    """
    result = jobs.run(job, *OPTION, "--restarts", 1)
    assert (result.returncode, result.stdout) == (0, "\n")


def test_damaged_checkpoint_in_object_storage_is_set_aside(jobs, s3):
    torchward.save({"step": 1}, f"{s3.url}/step_1.pt")
    with remote.upload(f"{s3.url}/step_2.pt") as file:
        file.write(save(jobs.folder / "cut.pt", cut=True))
    assert jobs.run("pass", "--checkpoint-dir", s3.url).returncode == 0
    assert sorted(entry.name for entry in locations.entries(s3.url)) == [".step_2.pt.set-aside", "step_1.pt"]


def test_checkpoint_that_another_job_is_writing_stays(jobs, folder):
    save(folder / "step_1.pt")
    save(folder / "step_2.pt", cut=True)
    with open(folder / "step_2.pt", "ab"):
        assert jobs.run(LISTS, *OPTION).stdout == "step_1.pt step_2.pt\n"


def test_good_checkpoint_is_verified_once_between_two_attempts(jobs, folder):
    save(folder / "step_1.pt")
    job = jobs.script("print('attempt', flush=True); sys.exit('OSError: [Errno 98] Address already in use')")
    counting = (
        "import torchward.cli, torchward.formats as formats; search = formats.search;"
        "formats.search = lambda *args, **options: print('search', flush=True) or search(*args, **options);"
        "torchward.cli.main()"
    )
    result = run(sys.executable, "-c", counting, "run", *OPTION, "--restarts", 1, "--", *job, cwd=jobs.folder)
    assert result.stdout.split() == ["search", "attempt", "search", "attempt", "search"]
