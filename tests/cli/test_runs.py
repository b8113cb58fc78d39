"""The morning after, with real runs: `runs`, `report`, and `explain` on a log that just stops."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.supervisor.jobs import wait_until
from tests.support.processes import TORCHWARD, run, torchward

TRAINING = """
import os, sys, torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
first = 1
if "own" in sys.argv and os.path.exists("ckpt/last.pt"):
    first = torch.load("ckpt/last.pt")["step"] + 1
for step in range(first, 41):
    loss = model(torch.randn(8, 4)).pow(2).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item()!r}")
    if "own" in sys.argv and step % 10 == 0:
        os.makedirs("ckpt", exist_ok=True)
        torch.save({"step": step}, "ckpt/last.pt")
    if step == 25 and os.environ.get("STOP"):
        exec(os.environ["STOP"])
"""


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    (tmp_path / "work dir").mkdir()
    monkeypatch.chdir(tmp_path / "work dir")


def report(*arguments):
    return json.loads(torchward("report", "--json", *arguments).stdout)


def recorded(tmp_path):
    return "".join(path.read_text() for path in tmp_path.glob("xdg/torchward/runs/*/*.jsonl"))


def test_every_run_is_listed_wherever_its_record_is_and_report_takes_its_row(tmp_path):
    empty = torchward("runs")
    assert (empty.returncode, empty.stdout) == (0, "") and "no run has been recorded" in empty.stderr
    torchward("run", "--record", tmp_path / "elsewhere", "--", sys.executable, "-c", "{}['night']")
    torchward("run", "--", "echo", "morning\x1b")
    heading, newest, oldest = torchward("runs").stdout.splitlines()
    assert newest.startswith("1 ") and "finished" in newest and newest.endswith("echo 'morning\\x1b'")
    assert oldest[heading.index("CAUSE") :].startswith("KeyError") and "work dir" in oldest
    assert (report("2")["exit_code"], report()["stdout"]) == (1, ["morning\x1b"])
    missing = torchward("report", "3")
    assert missing.returncode == 2 and "rows 1 to 2" in missing.stderr


def test_a_log_that_just_stops_leads_to_its_record_and_a_job_that_outlives_run_is_not_started_twice(tmp_path):
    job = "trap '' TERM; for n in 1 2 3; do echo epoch $n of a long training; done; read line"
    with open("train.log", "w") as log:
        process = subprocess.Popen([*TORCHWARD, "run", "sh", "-c", job], stdin=subprocess.PIPE, stdout=log, stderr=log)
    with process:
        wait_until(lambda: "epoch 3" in recorded(tmp_path))
        process.kill()
        process.wait()
        assert "still running" in report("train.log")["continue_note"]
    wait_until(lambda: report()["continue_command"])
    by_path = torchward("explain", "train.log")
    assert by_path.returncode == 1 and "Cut off after" in by_path.stdout and report()["record"] in by_path.stdout
    with open("train.log") as log:
        assert "record" in json.loads(torchward("explain", "--json", input=log.read()).stdout)
    assert "record" not in torchward("explain", input="epoch 1 of another training\nepoch 2 of it\n").stdout


@pytest.mark.slow
def test_a_job_that_was_cut_off_is_found_by_its_folder_and_continued_by_the_reports_command(tmp_path):
    with open("train.py", "w") as script:
        script.write(TRAINING)
    command = [*TORCHWARD, "run", "--resume", "state", "--save-every", "0.001s", "--", sys.executable, "train.py"]
    environment = os.environ | {"STOP": "import time; time.sleep(600)", "PYTHONUNBUFFERED": ""}
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        wait_until(lambda: all(text in recorded(tmp_path) for text in ('"snapshot"', '"step":25,"loss"', "step 25 l")))
        os.killpg(process.pid, signal.SIGKILL)
    torchward("run", "--", "true")
    wait_until(lambda: report("state")["continue_command"])
    cut = report("state")
    assert (cut["outcome"], cut["step"], cut["lost_steps"]) == ("cut off", 25, 25 - cut["saved_step"])
    assert cut["stdout"][-1] == f"step 25 loss {cut['loss']!r}"  # It was still in the job's buffer.

    continued = run("sh", "-c", cut["continue_command"], cwd="/")
    assert continued.returncode == 0 and f"resumed at step {cut['saved_step']}" in continued.stderr
    run("sh", "-c", cut["continue_command"])  # It only says that the job has finished.
    whole = report("1")
    assert (whole["outcome"], whole["step"], whole["lost_steps"]) == ("finished", 40, cut["lost_steps"])
    assert len(whole["all_attempts"]) == 2 and 0 < whole["kept_share"] < 1 and whole["continue_command"] is None
    assert len(json.loads(torchward("runs", "--json").stdout)["runs"]) == 2


@pytest.mark.slow
def test_a_script_with_its_own_checkpoints_is_one_job_over_two_commands():
    with open("train.py", "w") as script:
        script.write(TRAINING)
    torchward("run", "--", sys.executable, "train.py", "own", env={"STOP": "raise KeyError"})
    failed = report("ckpt")
    assert (failed["step"], failed["saved_step"], failed["lost_steps"]) == (25, 20, 5)
    assert run("sh", "-c", failed["continue_command"], cwd="/").stdout.startswith("step 21 ")
    whole = report("ckpt/last.pt")
    assert (whole["outcome"], whole["step"], whole["lost_steps"], len(whole["records"])) == ("finished", 40, 5, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "step", "is_exact"), [([], None, False), (["--resume", "state"], 28, True)])
def test_after_sigterm_the_last_step_is_exact_or_said_not_to_be(options, step, is_exact):
    with open("train.py", "w") as script:
        script.write(TRAINING)
    torchward("run", *options, "--", sys.executable, "train.py", env={"STOP": "os.kill(os.getpid(), 15)"})
    stopped = report()
    assert (stopped["step_is_exact"], stopped["lost_is_exact"]) == (is_exact, is_exact)
    assert stopped["step"] == step if step else stopped["step"] <= 25


def test_the_command_to_continue_runs_in_a_shell_without_the_notify_variable(tmp_path):
    (tmp_path / "work dir" / "a file").touch()
    job = "sh", "-c", 'echo "$# $TORCHWARD_NOTIFY_ON"; exit 3', "--token", "abc123def456"
    torchward("run", "--notify-on", "end", "--", *job, env={"TORCHWARD_NOTIFY": "true --password hunter2xyz"})
    failed = report()
    assert "TORCHWARD_NOTIFY to be set" in failed["continue_note"] and "hunter2" not in recorded(tmp_path)
    (tmp_path / "work dir" / "another").touch()
    again = run("sh", "-c", failed["continue_command"])
    assert (again.returncode, again.stdout) == (3, "1 end\n")
