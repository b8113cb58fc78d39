"""What `run` does for the files of a job that was killed. The jobs save with pickle, which needs no slow import."""

import os
import pickle
import shutil
import signal

import pytest
import torch

from tests.supervisor.jobs import finish
from tests.support.processes import torchward

KILLED_IN_A_SAVE = """
    import pickle
    class Kills:
        def __reduce__(self):
            {kill}
    def save(state):
        with open("out/ckpt.pkl", "wb") as file:
            pickle.dump(state, file)
    if os.path.exists("out/ckpt.pkl"):
        sys.exit(print(pickle.load(open("out/ckpt.pkl", "rb"))))
    os.mkdir("out")
    save("old")
    save([bytes(100_000), Kills()])
"""


def test_the_old_file_is_put_back_after_a_kill(jobs):
    result = jobs.run(KILLED_IN_A_SAVE.format(kill="os.kill(os.getpid(), 9)"))
    assert (result.returncode, "previous contents were put back" in result.stderr) == (137, True)
    assert pickle.loads((jobs.folder / "out/ckpt.pkl").read_bytes()) == "old"
    assert os.listdir(jobs.folder / "out") == ["ckpt.pkl"]


@pytest.mark.parametrize("next_start", ["run", "new container", "latest"])
def test_it_is_put_back_at_the_next_start_if_run_was_killed_too(jobs, tmp_path_factory, monkeypatch, next_start):
    monkeypatch.setenv("XDG_STATE_HOME", str(state := tmp_path_factory.mktemp("state")))
    job = KILLED_IN_A_SAVE.format(kill="print(flush=True), time.sleep(300)")
    process = jobs.start(job)
    os.killpg(process.pid, signal.SIGKILL)
    finish(process)
    if next_start != "run":
        shutil.rmtree(state)
    if next_start == "latest":
        assert torchward("latest", "out", cwd=jobs.folder).stdout == "out/ckpt.pkl\n"
    assert jobs.run(job).stdout == "old\n"
    assert os.listdir(jobs.folder / "out") == ["ckpt.pkl"]


RESTARTED = """
    import pickle
    first = not os.path.exists("started")
    open("started", "w").close()
    def write(path, step):
        with open(path, "wb") as file:
            pickle.dump({{"step": step}}, file)
    if {resumes} and not first:
        pickle.load(open("ckpt.pkl", "rb"))
    for step in (500, 1000) if first else (100, 200):
        {save}
    if first:
        os.kill(os.getpid(), 9)
"""
SAVES = {
    "overwrite": "write('ckpt.pkl', step)",
    "rename": "write('tmp', step), os.replace('tmp', 'ckpt.pkl')",
    "a shell deletes": "os.system('rm -f ckpt.pkl'), write('ckpt.pkl', step)",
    "delete first": "os.path.exists('ckpt.pkl') and os.remove('ckpt.pkl'), write('ckpt.pkl', step)",
}


@pytest.mark.parametrize("save", SAVES)
def test_a_restart_that_starts_over_keeps_the_earlier_checkpoint(jobs, save):
    result = jobs.run(RESTARTED.format(resumes=False, save=SAVES[save]), "--restarts", 1)
    assert "without protection" not in result.stderr
    [kept] = jobs.folder.glob(".*set-aside")
    assert [pickle.loads(path.read_bytes())["step"] for path in (kept, *jobs.folder.glob("*.pkl"))] == [1000, 200]
    assert (result.returncode, "started over" in result.stderr, str(kept) in result.stderr) == (0, True, True)


def test_a_restart_that_resumes_keeps_nothing_and_says_nothing(jobs):
    result = jobs.run(RESTARTED.format(resumes=True, save=SAVES["overwrite"]), "--restarts", 1)
    assert (result.returncode, "started over" in result.stderr, list(jobs.folder.glob(".*"))) == (0, False, [])


def test_reading_a_cached_data_set_is_not_a_resume(jobs):
    job = """
        import torch
        first = not os.path.exists("out")
        os.makedirs("out", exist_ok=True)
        torch.save(torch.ones(9), "out/data.pt") if first else torch.load("out/data.pt")
        torch.save({"model": torch.nn.Linear(1, 1).state_dict(), "step": 1000 if first else 200}, "out/ckpt.pt")
        first and os.kill(os.getpid(), 9)
    """
    assert "started over" in jobs.run(job, "--restarts", 1).stderr
    assert [torch.load(path)["step"] for path in sorted(jobs.folder.glob("out/*ckpt*"))] == [1000, 200]


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "torch.save(lambda: 0, 'optimizer.pt')"])
def test_the_verdict_says_when_a_model_and_its_optimizer_no_longer_match(jobs, end):
    job = f"""
        import torch
        model = torch.nn.Linear(1, 1)
        torch.save(model.state_dict(), "model.pt")
        torch.save({{"state": {{}}, "param_groups": [{{"lr": 1, "params": [0, 1]}}]}}, "optimizer.pt")
        time.sleep(0.05)
        torch.save(model.state_dict(), "model.pt")
        {end}
    """
    said = " ".join(jobs.run(job).stderr.split())
    assert "optimizer.pt was not, so the pair no longer matches" in said and "which verifies" not in said


def test_a_pair_that_was_saved_in_full_draws_no_warning(jobs):
    job = """
        import torch
        for _ in range(3):
            torch.save(torch.nn.Linear(1, 1).state_dict(), "model.pt")
            time.sleep(0.02)
            torch.save({"state": {}, "param_groups": [{"lr": 1, "params": [0, 1]}]}, "optimizer.pt")
        os.kill(os.getpid(), 9)
    """
    assert "no longer matches" not in jobs.run(job).stderr
