"""`run`'s side of `--resume`. Most of these jobs import no torch: they send the engine's events themselves."""

import json
import os
import shlex
import signal
import sys

import pytest

from tests.supervisor.jobs import finish
from tests.support.processes import run
from torchward.supervisor.resume.manifest import NAME

RESUME = ("--resume", "state")
TOKEN = "hf_" + "aB3xK9mQ2w" * 4
ENGINE = """
from torchward.checkpoint import layout
from torchward.record import channel, events
from torchward.resume import notes
from torchward.resume.protocol import ResumeSettings
from torchward.storage import lock, remote

folder = ResumeSettings.from_environment().folder
step = max((stored.step for stored in layout.list_steps(folder)), default=0)

def start():
    if step:
        channel.send(events.Resumed(step, "epoch 1", "exact", 3, []))
    channel.send(events.LoopFound("job.py:1"))

def snapshot(number=None):
    path = layout.step_path(folder, step + 1000, sharded=False)
    with remote.upload(path) as file:
        file.write(b"weights")
    with remote.upload(notes.path_of(folder, step + 1000)) as file:
        file.write(notes.SnapshotNotes(step=step + 1000, weights=["model"]).encode())
    channel.send(events.SaveFinished(path, 7, 0.1))
    channel.send(events.SnapshotSaved(step + 1000, "epoch 1", path, 7, 0.8, 0.1, number))

def refuse():
    path = layout.step_path(folder, step, sharded=False)
    channel.send(events.ResumeRefused(step, "the source has changed", ["job.py\\x1b[2J"], path, [["model"]], True))
    time.sleep(1)
    sys.exit(125)

def wait_for_signal(code=None):
    def stop(number, frame):
        channel.send(events.StopSignalSeen(number))
        time.sleep(0.3)
        snapshot(number)
        sys.exit(128 + number if code is None else code)
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, stop)
    start()
    print(os.getpid(), flush=True)
    time.sleep(200)
"""
FAILS_ONCE = "start(); print('from', step); snapshot(); sys.exit(0 if step else 1)"


def job(jobs, source, *arguments):
    return [*jobs.script(ENGINE + source), *arguments]


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.glob("*.*")}


def test_stopped_job_continues_and_a_finished_one_is_not_started_again(jobs):
    command = job(jobs, "start() if step else wait_for_signal(); print('done')")
    process = jobs.start(command, *RESUME)
    process.terminate()
    stopped = finish(process)
    assert (stopped.returncode, jobs.answer[0], jobs.report["resume"]) == (143, "preempted", None)
    assert stopped.stderr.splitlines()[-2:] == [
        "torchward: saved step 1,000 (epoch 1) in 0.8 s; stopping on SIGTERM",
        "torchward: to continue from step 1,000, run the same command again",
    ]
    assert "--resume" not in json.dumps(jobs.report["findings"])
    resumed = jobs.run(command, *RESUME)
    assert "resumed at step 1,000 (epoch 1); 3 replayed steps match the first run exactly" in resumed.stderr
    assert (resumed.returncode, jobs.report["resume"]) == (0, {"step": 1000, "verdict": "exact"})
    report = (sys.executable, "-m", "torchward", "report", jobs.folder / "record")
    assert "Resumed at step 1,000: 3 replayed steps" in run(*report).stdout
    assert json.loads(run(*report, "--json").stdout)["resume"] == {"step": 1000, "verdict": "exact"}
    run(*report, "-o", jobs.folder / "page.html")
    assert "Resumed at step 1,000" in (jobs.folder / "page.html").read_text()
    again = jobs.run(command, *RESUME, "--accept-changes")
    assert (again.returncode, again.stdout) == (0, "")
    assert "already finished" in again.stderr
    assert jobs.run([*command, "--epochs=9"], *RESUME).returncode == 125
    assert jobs.run([*command, "--epochs=9"], *RESUME, "--accept-changes").stdout == "done\n"


def test_job_that_exits_0_on_a_signal_of_its_own_has_not_finished(jobs):
    command = job(jobs, "start() if step else wait_for_signal(code=0); print('done')")
    process = jobs.start(command, *RESUME)
    os.kill(int(process.ready), signal.SIGTERM)
    assert finish(process).returncode == 128 + signal.SIGTERM
    assert jobs.run(command, *RESUME).stdout == "done\n"


def test_changed_command_is_refused_until_it_is_accepted(jobs):
    source = "start(); snapshot(); sys.exit(1)"
    jobs.run(job(jobs, source, "--lr", "0.1"), *RESUME)
    before, changed = contents(jobs.folder / "state"), job(jobs, source, "--lr", "0.2")
    result = jobs.run(changed, *RESUME, "--restarts", 2, "--notify", "cat > notified")
    assert json.loads((jobs.folder / "notified").read_text())["resume"]["verdict"] == "refused"
    assert (result.returncode, jobs.report["resume"]) == (125, {"step": 1000, "verdict": "refused"})
    assert "--lr 0.1 is now --lr 0.2" in result.stderr
    assert "torch.load('state/step-00001000.pt')['model']" in result.stderr
    assert contents(jobs.folder / "state") == before
    pasted = shlex.split(next(line for line in result.stderr.splitlines() if "--accept-changes" in line))
    assert "resumed at step 1,000" in run(sys.executable, "-m", *pasted, cwd=jobs.folder).stderr
    assert "resumed at step 2,000" in jobs.run(changed, *RESUME).stderr


def test_mistyped_command_that_took_no_snapshot_is_forgotten(jobs):
    assert jobs.run(job(jobs, "sys.exit(2)", "--lrr"), *RESUME).returncode == 2
    assert jobs.run(job(jobs, "start()", "--lr"), *RESUME).returncode == 0


def test_refusal_by_the_job_ends_its_shell_script_and_is_not_restarted(jobs):
    script = shlex.join(job(jobs, "refuse() if step else (start(), snapshot()); sys.exit(1)"))
    command = ["bash", "-c", f"{script}; test $? = 1 && exit 1; touch went-on"]
    jobs.run(command, *RESUME)
    before = contents(jobs.folder / "state")
    result = jobs.run(command, *RESUME, "--restarts", 3, "--accept-changes")
    assert (result.returncode, len(jobs.report["attempts"]), jobs.report["findings"]) == (125, 1, [])
    assert "torch.load('state/step-00001000.pt')['model']" in result.stderr
    assert "\x1b" not in result.stderr
    assert contents(jobs.folder / "state") == before
    assert not (jobs.folder / "went-on").exists()


def test_job_that_ends_without_a_look_at_its_snapshot_has_not_finished(jobs):
    command = job(jobs, "channel.descriptor(); step or (start(), snapshot(), sys.exit(1))")
    jobs.run(command, *RESUME)
    assert (jobs.run(command, *RESUME).returncode, jobs.report["resume"]["verdict"]) == (125, "refused")


def test_no_secret_is_stored_or_printed(jobs):
    jobs.run(job(jobs, FAILS_ONCE, "--password", "hunter2", TOKEN), *RESUME)
    result = jobs.run(job(jobs, FAILS_ONCE, "--password", "hunter3", TOKEN), *RESUME)
    assert (result.returncode, "a secret differs" in result.stderr) == (125, True)
    for text in (result.stderr, (jobs.folder / "state" / NAME).read_text()):
        assert "hunter" not in text
        assert TOKEN not in text
    assert jobs.run(job(jobs, FAILS_ONCE, "--password", "hunter2", TOKEN), *RESUME).returncode == 0


@pytest.mark.parametrize("text", [None, "{", '{"version": 1, "command": 3}', '{"version": 2}'])
def test_snapshots_of_an_unknown_command_are_refused(jobs, text):
    (state := jobs.folder / "state").mkdir()
    (state / "step-00000007.pt").touch()
    if text:
        (state / NAME).write_text(text)
    result = jobs.run(job(jobs, "print('started')"), *RESUME)
    assert (result.returncode, result.stdout, jobs.report["resume"]["step"]) == (125, "", 7)


def test_second_job_in_a_folder_is_not_started(jobs):
    jobs.start(job(jobs, "held = lock.lock_folder(folder); wait_for_signal()"), *RESUME)
    before = contents(jobs.folder / "state")
    result = jobs.run(["echo", "started"], *RESUME)
    assert (result.returncode, result.stdout) == (125, "")
    assert "Another job" in result.stderr
    assert contents(jobs.folder / "state") == before


def test_only_the_node_of_rank_0_says_that_the_job_has_finished(jobs):
    def node(rank):
        return jobs.run(["env", f"NODE_RANK={rank}", "bash", "-c", 'RANK=$NODE_RANK "$@"', "-", *command], *RESUME)

    command = job(jobs, "start(); print('started')")
    assert [node(rank).stdout for rank in (1, 0, 1, 0)] == ["started\n", "started\n", "", ""]


def test_a_job_whose_rank_0_starts_the_other_ranks_finishes(jobs):
    hello = "from torchward.record import channel, events; channel.send(events.LoopFound('job.py:1'))"
    other = f"import subprocess; subprocess.run(['env', 'RANK=1', sys.executable, '-c', {hello!r}], check=True)"
    command = job(jobs, f"{other}; start(); print('started')")
    assert [jobs.run(command, *RESUME).stdout for _ in range(2)] == ["started\n", ""]


@pytest.mark.parametrize(
    ("wrapper", "number"),
    [
        ("{}; echo went on", signal.SIGTERM),
        ("{}; exit $?", signal.SIGINT),
        ("trap 'echo trapped' TERM; {}; exit $?", signal.SIGTERM),
        ("trap 'exit 0' USR1; {} & wait", signal.SIGUSR1),
    ],
)
def test_signal_reaches_the_job_through_a_shell_script(jobs, wrapper, number):
    process = jobs.start(["bash", "-c", wrapper.format(shlex.join(job(jobs, "wait_for_signal()")))], *RESUME)
    process.send_signal(number)
    result = finish(process)
    assert f"stopping on {number.name}" in result.stderr
    assert "went on" not in result.stdout
    assert not json.loads((jobs.folder / "state" / NAME).read_text())["finished"]


def test_snapshot_in_the_background_holds_no_signal_back(jobs):
    source = "channel.send(events.SaveStarted(layout.step_path(folder, 5, sharded=False))); wait_for_signal()"
    process = jobs.start(job(jobs, source), *RESUME)
    process.terminate()
    assert "stopping on SIGTERM" in finish(process).stderr


def test_restarts_go_on_for_as_long_as_there_are_new_snapshots(jobs):
    source = "start(); print(step, flush=True); step < 2000 and snapshot(); os.kill(os.getpid(), signal.SIGKILL)"
    process = jobs.start(job(jobs, source), *RESUME, "--restarts", 9, clock_speed=20)
    result = finish(process)
    assert (process.ready + result.stdout).split() == ["0", "1000", "2000"]
    assert "started over" not in result.stderr
    assert jobs.report["resume"] == {"step": 2000, "verdict": "exact"}


def test_sets_keep_their_order_from_one_start_to_the_next(jobs):
    command = job(jobs, "start(); snapshot(); print(hash('a')); sys.exit(1)")
    first = jobs.run(command, *RESUME)
    assert first.stdout == jobs.run(command, *RESUME).stdout != ""


def test_folder_may_be_in_object_storage(jobs, s3):
    command, option = job(jobs, FAILS_ONCE), ("--resume", f"{s3.url}/state/")
    assert [jobs.run(command, *option).stdout for _ in range(3)] == ["from 0\n", "from 1000\n", ""]
    assert {"state/step-00002000.pt", f"state/{NAME}"} <= set(s3.names())


def test_verdict_on_a_stopped_job_recommends_resume_with_its_own_command(jobs):
    process = jobs.start([*jobs.script("print(flush=True); time.sleep(200)"), "a b", "--token", TOKEN])
    process.terminate()
    stderr = finish(process).stderr
    assert f"torchward run --record {jobs.folder}/record --resume state -- " in stderr
    assert "job.py 'a b' --token '***'\n" in stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--resume", ""], "needs a folder"),
        (["--resume"], "needs a folder"),
        (["--resume", "job.py"], "is not a folder"),
        (["--resume", "job.py/state"], "cannot use job.py/state"),
        (["--resume", "nowhere://state"], "cannot use nowhere://state"),
        (["--save-every", "1m"], "needs --resume"),
        (["--accept-changes"], "needs --resume"),
        ([*RESUME, "--without", "saves"], "--without saves"),
    ],
)
def test_bad_options_start_nothing(jobs, options, message):
    result = jobs.run("print('started')", *options)
    assert (result.returncode, result.stdout, message in result.stderr) == (125, "", True)


def test_finished_run_continues_with_edited_source_only_when_that_is_accepted(jobs):
    source = """
        import torch
        weight = torch.zeros(1, requires_grad=True)
        for step in range({}):
            weight.sum().backward()
        print(int(weight.grad))
    """
    assert jobs.run(source.format(10), *RESUME).stdout == "10\n"
    result = jobs.run(source.format(20), *RESUME)
    assert (result.returncode, result.stdout, "job.py has changed since" in result.stderr) == (0, "", True)
    assert jobs.run(source.format(20), *RESUME, "--accept-changes").stdout == "20\n"
    assert jobs.report["resume"]["verdict"] == "exact"
    assert jobs.run(source.format(20), *RESUME, "--accept-changes").stdout == ""
