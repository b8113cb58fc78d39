"""Which runs are one job."""

import pytest

from tests.record.runs import Night, resumed, saved, snapshot, trained, under_slurm
from torchward.record import index
from torchward.record.reading.history import previous_run, read_jobs
from torchward.record.writer import RecordWriter

STATE = "/app/state"


@pytest.fixture
def night(tmp_path):
    return Night(tmp_path)


def shape(night):
    """For each job, newest first, the number of nodes at each of its starts."""
    return [list(map(len, job.starts)) for job in read_jobs(index.journals_under(str(night.folder)))]


def test_a_command_that_is_given_again_is_another_job_unless_it_loads_what_the_first_saved(night):
    night.run(0, saved(5, 5), exit_code=1)
    night.run(100, (1, "loaded", {"path": "/data/pretrained.pt"}), saved(5, 5), exit_code=1)
    assert shape(night) == [[1], [1]]
    night.run(200, (1, "loaded", {"path": "/app/ckpt/last.pt"}), exit_code=0)
    night.run(300, (1, "loaded", {"path": "/app/ckpt/last.pt"}), exit_code=0, command=["python", "evaluate.py"])
    assert shape(night) == [[1], [1, 1], [1]]


def test_the_runs_of_a_resume_folder_are_one_job_until_the_folder_is_emptied(night):
    night.run(0, trained(9, 1, 9), snapshot(9, 8), resume=STATE)
    night.run(50, exit_code=0, command=["echo"])
    night.run(100, resumed(2, 8), trained(9, 9, 15), resume=STATE, host="node2", command=["python", "train.py", "-v"])
    assert shape(night) == [[1, 1], [1]]
    night.run(200, snapshot(3, 3), trained(9, 1, 9), resume=STATE, command=["python", "train.py", "-v"])
    assert shape(night) == [[1], [1, 1], [1]]


def test_the_nodes_and_requeues_of_a_slurm_job_are_one_job_and_its_neighbours_in_an_array_are_not(night):
    for restarts in range(3):
        for id in ("7_0", "7_1"):
            for task in range(2):
                command = ["torchrun", "--node-rank", str(task), "train.py"]
                job = under_slurm(restarts, task, 2, id)
                night.run(100 * restarts + task, trained(50, 1, 9), exit_code=143, command=command, scheduled=job)
    assert shape(night) == [[2, 2, 2], [2, 2, 2]]


def test_other_commands_of_one_slurm_job_are_other_jobs(night):
    night.run(0, exit_code=0, command=["python", "prepare.py"], scheduled=under_slurm())
    for task in range(2):
        command = ["python", "train.py", "--seed", str(task)]
        night.run(10, trained(9, 1, 9), command=command, scheduled=under_slurm(task=task, tasks=2))
    assert shape(night) == [[1], [1], [1]]


@pytest.mark.parametrize(
    ("launcher", "entries", "expected"),
    [
        ("torchrun --nnodes 2 --node_rank={} train.py", [], [[2]]),
        ("bash train.sh {}", [(1, "group", {"key": "node1:29500"})], [[2]]),
        ("torchrun --nnodes=1 --master-port 2950{} train.py", [], [[1], [1]]),
        ("python train.py", [], [[1], [1]]),
    ],
)
def test_runs_at_the_same_time_are_nodes_only_if_they_train_together(night, launcher, entries, expected):
    for node in range(2):
        night.run(node, *entries, trained(20, 1, 9), command=launcher.format(node).split(), host=f"node{node}")
    assert shape(night) == expected


def test_a_damaged_or_deleted_record_hides_no_other(night, tmp_path):
    night.run(0, exit_code=0).write_text("{")
    night.run(10, exit_code=0)
    assert len(read_jobs([*index.journals_under(str(tmp_path)), str(tmp_path / "gone.jsonl")])) == 1


def test_the_previous_run_is_the_last_of_the_same_command_that_has_ended(tmp_path):
    ended = RecordWriter(str(tmp_path), ["job", "a"])
    ended.finish({"exit_code": 3, "findings": [], "exception": None, "attempts": []})
    other, live = RecordWriter(str(tmp_path), ["job", "b"]), RecordWriter(str(tmp_path), ["job", "a"])
    assert previous_run(RecordWriter(str(tmp_path), ["job", "a"])).exit_code == 3
    assert (previous_run(other), previous_run(live).exit_code) == (None, 3)
