"""A job's runs as one report: its work, its nodes, and the command that continues it."""

import json
import shlex

import pytest
from click.testing import CliRunner

from tests.record.runs import DISK_FULL, START, Night, resumed, saved, snapshot, trained, under_slurm
from torchward.cli import torchward
from torchward.findings import Finding
from torchward.record.limits import LONGEST_TEXT, shorten

STATE = "/app/state"
PEER_LOST = Finding("peer-lost", "likely", "error", "Another rank went away.")
SUBMITTED = 0, "submitted", {"command": ["sbatch", "a b.sh"], "directory": "/app"}
BUG = {"exception": {"text": "KeyError: 'x'", "frame": None, "in_program": True}}


@pytest.fixture
def night(tmp_path):
    return Night(tmp_path)


def show(night, *arguments):
    result = CliRunner().invoke(torchward, [*arguments, "--record", str(night.folder)], catch_exceptions=False)
    return json.loads(result.stdout) if "--json" in arguments else " ".join(result.output.split())


def report(night, *keys):
    shown = show(night, "report", "--json")
    return tuple(shown[key] for key in keys)


def test_work_is_lost_back_to_the_snapshot_from_which_each_start_continued(night):
    night.run(0, snapshot(50, 40), snapshot(90, 80), trained(100, 1, 90), resume=STATE)
    night.run(5000, resumed(10, 40), snapshot(70, 100), trained(99, 41, 130), exit_code=1, resume=STATE)
    assert report(night, "step", "loss", "saved_step") == (130, 1 / 130, 100)
    assert report(night, "lost_steps", "lost_seconds", "kept_seconds") == (50 + 30, 80, 100)
    assert report(night, "total_seconds", "waited_seconds", "kept_share") == (200, 4900, 0.5)
    assert [attempt["exit_code"] for attempt in report(night, "all_attempts")[0]] == [None, 1]
    shown = show(night, "report")
    assert "Work lost at least 80 steps, 80 seconds Time kept 50%: 1:40 of training in 3:20" in shown
    assert "1:40 Cut off 1:40 Started again, attempt 2, after a wait of 82 minutes" in shown


@pytest.mark.parametrize(("loaded", "step", "lost"), [("/app/ckpt/last.pt", 70, 10), ("/data/base.pt", 50, 30)])
def test_a_restart_keeps_the_earlier_work_only_if_it_loads_it(night, loaded, step, lost):
    first = saved(20, 20), trained(30, 1, 30), (31, "attempt-ended", {"attempt": 1, "exit_code": 137})
    second = (32, "attempt-started", {"attempt": 2}), (33, "loaded", {"path": loaded}), trained(90, 1, 50, attempt=2)
    night.run(0, *first, *second, exit_code=0)
    assert report(night, "step", "lost_steps", "continue_command") == (step, lost, None)


def test_a_backward_pass_while_catching_up_is_no_start_from_the_beginning(night):
    night.run(0, snapshot(50, 40), trained(50, 1, 42), resume=STATE)
    night.run(100, trained(5, 1, 1), resume=STATE)
    assert report(night, "step", "lost_steps") == (42, 2)
    night.run(200, resumed(5, 40), trained(20, 1, 50), exit_code=0, resume=STATE)
    assert report(night, "step", "lost_steps") == (50, 2)


def test_a_save_that_was_rescued_from_a_full_disk_is_not_lost_work(night):
    failed = 9, "save-failed", {"path": "/app/ckpt/b.pt", "step": 9, "rescued": True}
    night.run(0, saved(5, 5), trained(9, 1, 9), failed, exit_code=1, findings=[DISK_FULL])
    assert report(night, "saved", "rescued", "lost_steps") == ("/app/ckpt/b.pt", True, 0)
    assert "ckpt/b.pt, which you have to move back" in report(night, "continue_note")[0]


def test_a_job_without_steps_has_lost_the_time_since_its_last_save(night):
    night.run(0, saved(20, None), (59, "log", {"text": "bye"}), exit_code=1)
    assert report(night, "step", "lost_seconds", "kept_share") == (None, 40, None)


def test_a_job_that_exits_0_when_it_is_stopped_has_not_finished(night):
    night.run(0, saved(5, 5), trained(9, 1, 9), (9, "signal", {"name": "SIGTERM"}), exit_code=0)
    assert report(night, "outcome", "lost_steps") == ("stopped", 4)
    assert "continues if the script loads ckpt/last.pt" in report(night, "continue_note")[0]
    night.run(100, (9, "signal", {"name": "SIGINT"}), trained(5000, 1, 5000), exit_code=0)
    assert report(night, "outcome") == ("finished",)


@pytest.mark.parametrize(
    ("ending", "outcome", "cause"),
    [
        ({"exit_code": 1, "findings": [DISK_FULL]}, "failed", "disk-full"),
        ({"exit_code": 1, "report": BUG}, "failed", None),
        ({}, "cut off", None),
    ],
)
def test_the_node_that_failed_explains_the_job_and_the_first_rank_gives_its_steps(night, ending, outcome, cause):
    first, second = (under_slurm(task=task, tasks=2) for task in range(2))
    printed = 9, "stdout", {"text": "epoch 3"}
    night.run(0, trained(9, 1, 9), printed, exit_code=1, findings=[PEER_LOST], scheduled=first)
    night.run(1, trained(20, 1, 8, rank=4), (20, "log", {"text": "last words"}), scheduled=second, **ending)
    assert report(night, "outcome", "cause", "step", "hosts") == (outcome, cause, 9, ["n0", "n1"])
    assert report(night, "stdout", "stderr") == (["epoch 3"], ["last words"])
    assert "n0 failed with exit code 1: peer-lost" in show(night, "report")


@pytest.mark.parametrize(
    ("entries", "keys", "expected", "words"),
    [
        ([snapshot(5, 5)], {"resume": STATE}, f"torchward run --resume {STATE} --", "continues from step 5"),
        ([], {"resume": STATE}, f"torchward run --resume {STATE} --", "no snapshot had been taken"),
        ([snapshot(5, 5)], {"resume": STATE, "exit_code": 1, "report": BUG}, "run --accept-changes --resume", "fixed"),
        ([], {}, "torchward run --resume state --", "starts over, since nothing was saved"),
        ([(1, "loaded", {"path": "/app/last.pt"})], {}, "torchward run", "starts where this run did"),
        ([saved(5, 5)], {"variables": {"TORCHWARD_RESTARTS": "2"}}, "TORCHWARD_RESTARTS=2 torchward run --", "loads"),
        ([saved(5, 5)], {"options": ["--notify", "ntfy://***", "--notify-on=end", "--"]}, "run -- ", "left out"),
        ([saved(5, 5)], {"command": ["python", "--token", "***"]}, "--token '***'", "Put the secret back"),
        ([SUBMITTED], {"scheduled": under_slurm()}, "&& sbatch 'a b.sh'", "options that you gave sbatch"),
        ([SUBMITTED], {"scheduled": under_slurm(id="7_3")}, "sbatch --array=3 'a b.sh'", "nothing was saved"),
    ],
)
def test_the_command_to_continue_fits_the_run(night, entries, keys, expected, words):
    night.run(0, *entries, trained(9, 1, 9), **keys)
    command, note = report(night, "continue_command", "continue_note")
    assert command.startswith("cd /app && ") and expected in command and words in note


def test_after_a_refusal_the_command_is_the_one_that_the_snapshots_belong_to(night):
    night.run(0, snapshot(5, 5), trained(9, 1, 9), resume=STATE, command=["python", "train.py", "$(lr)", "a b"])
    night.run(50, resumed(1, 5, "refused"), exit_code=125, resume=STATE, command=["python", "other.py"])
    assert shlex.split(report(night, "continue_command")[0])[-3:] == ["train.py", "$(lr)", "a b"]


def test_nodes_that_were_started_by_hand_each_get_their_command(night):
    for node in range(2):
        night.run(0, saved(5, 5), command=["torchrun", "--nnodes=2", f"--node-rank={node}"], host=f"gpu{node}")
    lines = report(night, "continue_command")[0].split("\n")
    assert [line.rpartition("=")[2] for line in lines] == ["0  # on gpu0", "1  # on gpu1"]


def test_a_requeued_job_says_so_and_is_found_by_its_id(night):
    stopped = {"stopped": {"reason": "time limit", "requeued": True}}
    night.run(0, snapshot(9, 9), trained(9, 1, 9), exit_code=143, report=stopped, resume=STATE, scheduled=under_slurm())
    night.run(50, exit_code=0, command=["echo"])
    shown = show(night, "report", "4711")
    assert shown.startswith("Requeued after 10 seconds (time limit)") and "Slurm has requeued job 4711" in shown
    assert "requeued time limit 9 job 4711 n0:/app python train.py" in show(night, "runs")


@pytest.mark.parametrize(("limit", "stopped"), [(10, {"reason": "time limit", "requeued": False}), (3600, None)])
def test_a_record_that_stops_at_the_time_limit_is_put_down_to_that(night, limit, stopped):
    night.run(0, (0, "time-limit", {"at": START + limit}), trained(9, 1, 9), scheduled=under_slurm())
    assert report(night, "outcome", "stopped") == ("cut off", stopped)


def test_the_page_has_the_work_and_the_command_as_text(night, tmp_path):
    night.run(0, snapshot(5, 5), trained(9, 1, 9), resume=STATE, command=["python", "<b>.py"])
    show(night, "report", "-o", str(tmp_path / "page.html"))
    page = (tmp_path / "page.html").read_text()
    assert "at least 4 steps" in page and "-- python &#39;&lt;b&gt;.py&#39;</pre>" in page and "<b>.py" not in page


def test_the_released_keys_describe_the_last_start_and_a_record_its_own_run(night):
    first = night.run(0, saved(5, 5), snapshot(5, 5), trained(9, 1, 9), exit_code=1, findings=[DISK_FULL], resume=STATE)
    last = night.run(100, resumed(1, 5), saved(9, 9), trained(19, 6, 20), exit_code=0, resume=STATE)
    assert report(night, "started", "seconds", "saves", "exit_code") == (START + 100, 20, 1, 0)
    assert report(night, "first_started", "total_seconds", "continued_in") == (START, 30, None)
    assert [len(each) for each in report(night, "attempts", "all_attempts")] == [1, 2]
    assert "Attempt 1 disk-full" in (shown := show(night, "report")) and "df -h" not in shown
    own = show(night, "report", "--json", str(first))
    assert (own["exit_code"], own["record"], own["continued_in"]) == (1, str(first), str(last))
    assert own["continue_command"] is None and str(last) in own["continue_note"]


@pytest.mark.parametrize(("partial", "words"), [(True, "at least "), (False, "")])
def test_the_steps_of_a_process_that_did_not_report_its_end_are_a_lower_bound(night, partial, words):
    at, kind, keys = trained(9, 1, 9)
    night.run(0, saved(5, 5), (at, kind, keys | {"partial": partial}), exit_code=1)
    shown = show(night, "report")
    assert f"Last step {words}9," in shown and f"Work lost {words}4 steps" in shown
    assert (" 9+ " in show(night, "runs")) is partial


def test_a_job_continues_from_a_save_that_its_record_missed(night):
    night.run(0, saved(5, 20, "/app/out/checkpoint-20"), trained(5, 1, 20))
    loaded = 1, "loaded", {"path": "/app/out/checkpoint-30/optimizer.pt"}
    night.run(50, loaded, saved(30, 30, "/app/out/checkpoint-60"), trained(30, 1, 30), exit_code=0)
    assert report(night, "step", "step_is_exact", "lost_steps") == (50, False, 0)
    assert "Last save out/checkpoint-60 Work lost" in show(night, "report")


def test_steps_after_a_checkpoint_of_an_unrecorded_run_are_a_lower_bound(night):
    night.run(0, (1, "loaded", {"path": "/app/ckpt/last.pt"}), saved(5, 5), trained(9, 1, 9), exit_code=0)
    assert "Last step at least 9," in show(night, "report")


def test_a_command_that_was_not_recorded_whole_is_not_offered(night):
    night.run(0, exit_code=1, command=["python", "-c", shorten("pass;" * 1000, LONGEST_TEXT)])
    assert report(night, "continue_command") == (None,) and "too long" in report(night, "continue_note")[0]


def test_a_file_from_before_training_is_no_checkpoint_and_another_jobs_state_is_not_taken(night, tmp_path):
    (tmp_path / "state").mkdir()
    path = night.run(0, saved(1, None, "/app/tokens.pt"), trained(9, 1, 9), exit_code=1)
    path.write_text(path.read_text().replace('"/app"', json.dumps(str(tmp_path))))
    assert "run --resume state-2 --" in report(night, "continue_command")[0]


def test_a_folder_without_records_is_named(night):
    assert f"{night.folder} holds no record" in show(night, "runs")


def test_a_job_that_could_not_be_started_says_why(night):
    night.run(0, (1, "not-started", {"text": "cannot use state: No space left on device"}), exit_code=125)
    assert "The job was not started: cannot use state: No space left on device" in show(night, "report")
