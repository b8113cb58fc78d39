import pytest

from torchward.host.scheduled_job import scheduled_job

BATCH = {"SLURM_JOB_ID": "4711", "SLURM_CLUSTER_NAME": "hpc", "SLURMD_NODENAME": "n1", "SLURM_JOB_NUM_NODES": "2"}
STEP = BATCH | {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "2"}


def test_a_job_keeps_its_key_on_another_node_and_after_a_requeue():
    first = scheduled_job(STEP)
    later = scheduled_job(
        STEP | {"SLURM_RESTART_COUNT": "3", "SLURMD_NODENAME": "n2", "SLURM_NODEID": "1", "SLURM_PROCID": "1"}
    )
    assert first.key == later.key
    assert (later.id, later.restarts, later.node, later.node_index, later.task) == ("4711", 3, "n2", 1, 1)


def test_each_task_of_an_array_is_a_job_of_its_own():
    """The last task has the array's own id, which in a command means all the tasks."""
    array = BATCH | {"SLURM_ARRAY_JOB_ID": "4711"}
    assert [scheduled_job(array | {"SLURM_ARRAY_TASK_ID": task}).id for task in "07"] == ["4711_0", "4711_7"]


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": "4294967290"}])
def test_a_batch_script_and_an_interactive_shell_are_no_step(step):
    job = scheduled_job(BATCH | {"SLURM_NTASKS": "8"} | step)
    assert (job.step, job.nodes, job.tasks) == (None, 2, 1)


@pytest.mark.parametrize("value", ["", "-1", "--all", "1 2", "9" * 5000])
def test_what_is_no_job_id_is_no_job(value):
    assert scheduled_job({"SLURM_JOB_ID": value}) is None
