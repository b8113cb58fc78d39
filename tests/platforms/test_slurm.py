"""`run` on a real Slurm. These tests mostly wait, so all that are selected run at once, each in a thread."""

import json
import os
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.platforms.namespaces import wait_for
from tests.platforms.slurm import Slurm
from tests.support.processes import run

TRAINING = Path(__file__).with_name("slurm_training.py")
RUN = "torchward run --record record-$SLURM_RESTART_COUNT"
RESUMABLE = f"{RUN} --resume state --requeue -- python train.py"
PATIENCE_SECONDS = 420
SCENARIOS = {}


class Job:
    """One job, in a folder of its own that holds `train.py`."""

    def __init__(self, slurm, folder):
        self.slurm, self.folder, self.id = slurm, folder, None
        shutil.copy(TRAINING, folder / "train.py")

    def submit(self, script, *options):
        header = "#SBATCH --time=30 --requeue --open-mode=append --output=job.out"
        self.id = self.slurm.submit(self.folder, f"{header}\n{script}", *options)

    @property
    def output(self):
        return "".join(path.read_text() for kind in ("out", "err") for path in sorted(self.folder.rglob(f"*.{kind}")))

    @property
    def stopped(self):
        """How the first start ended, by its report."""
        report = json.loads((self.folder / "record-" / "report.json").read_text())
        return report["exit_code"], report.get("stopped")

    def wait_for_text(self, text, times=1):
        wait_for(lambda: self.output.count(text) >= times, f"{text!r} in {self.folder}", PATIENCE_SECONDS)

    def wait_for_state(self, state, restarts=0):
        """Wait until the job has left the queue, and check how."""

        def at_rest():
            time.sleep(1)
            now, count = self.slurm.field(self.id, "State,RestartCnt").split()
            return now not in ("PENDING", "RUNNING", "COMPLETING") and (now, int(count))

        assert wait_for(at_rest, f"{state} in {self.folder}", PATIENCE_SECONDS) == (state, restarts), self.output

    def end_in(self, seconds):
        self.slurm.shell(f"scontrol update job={self.id} EndTime=now+{seconds}")

    def wait_for_requeue(self):
        def is_requeued():
            time.sleep(1)
            state, count = self.slurm.field(self.id, "State,RestartCnt").split()
            assert state in ("PENDING", "RUNNING", "SIGNALING", "COMPLETING"), self.output
            return count == "1" and state != "COMPLETING"

        wait_for(is_requeued, f"a requeue in {self.folder}", PATIENCE_SECONDS)
        self.slurm.shell(f"scontrol update job={self.id} TimeLimit=30")  # `end_in` has changed it for good.

    def cancel_after_requeue(self):
        self.wait_for_requeue()
        self.slurm.shell(f"scancel {self.id}")
        self.wait_for_state("CANCELLED", restarts=1)

    def finish_after_requeue(self, expected):
        self.wait_for_requeue()
        (self.folder / "hurry").touch()
        self.wait_for_state("COMPLETED", restarts=1)
        assert expected in self.output


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    (folder / "hurry").touch()
    expected = run(sys.executable, TRAINING, cwd=folder).stdout.splitlines()[-1]
    selected = [item.name for item in request.session.items if item.name in SCENARIOS]
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    with ThreadPoolExecutor(len(selected)) as threads, Slurm(tmp_path_factory.mktemp("slurm"), {"PATH": path}) as slurm:
        yield {
            name: threads.submit(SCENARIOS[name], Job(slurm, tmp_path_factory.mktemp(name[5:45])), expected)
            for name in selected
        }


def overlapped(scenario):
    """Make a test of `scenario(job, expected)`, where `expected` is the last line of a run that nothing interrupts."""
    SCENARIOS[scenario.__name__] = scenario
    return lambda outcomes: outcomes[scenario.__name__].result()


@overlapped
def test_a_plain_batch_script_outlives_its_time_limit(job, expected):
    job.submit(f"{RESUMABLE}\necho next line", "--time=2")
    job.finish_after_requeue(expected)
    assert job.stopped == (143, {"reason": "time limit", "requeued": True})
    assert "no signal from Slurm can reach this job" in job.output
    assert "stopped for its time limit" in job.output
    assert "3 replayed steps match the first run exactly" in job.output
    assert job.output.count("next line") == 1
    assert "DUE TO TIME LIMIT" not in job.output


@overlapped
def test_two_nodes_save_together_and_requeue_once(job, expected):
    torchrun = "python -m torch.distributed.run --nnodes=2 --node-rank=$SLURM_NODEID --master-addr=127.0.0.1"
    line = f"exec torchward run --resume state --requeue -- {torchrun} train.py ddp own-checkpoints"
    job.submit(f"srun --kill-on-bad-exit bash -c '{line}'", "--nodes=2")
    job.wait_for_text("training\n", times=2)
    job.end_in(75)
    job.finish_after_requeue(expected)
    assert job.output.count("requeuing job") == 1
    assert job.output.count("stopped for its time limit") == 2
    saved = set(re.findall(r"saved step (\d+) .*stopping on", job.output))
    assert saved == set(re.findall(r"resumed at step (\d+) .*exactly", job.output)) != set()
    assert "no signal" not in job.output
    report = json.loads(job.slurm.shell(f"torchward report --json {job.folder}/state"))
    assert (report["outcome"], report["job_id"], sorted(report["hosts"])) == ("finished", job.id, ["n1", "n2"])
    assert (len(report["records"]), len(report["all_attempts"])) == (4, 2) and report["lost_steps"] <= 3


@overlapped
def test_ranks_are_reached_behind_an_srun_inside_run(job, expected):
    ranks = (
        "MASTER_ADDR=127.0.0.1 MASTER_PORT=29501 WORLD_SIZE=2 RANK=$SLURM_PROCID exec python train.py ddp checkpoints"
    )
    job.submit(f"torchward run --requeue -- srun bash -c '{ranks}'", "--nodes=2")
    job.wait_for_text("training\n", times=2)
    job.end_in(60)
    job.cancel_after_requeue()
    assert "Start it with `srun torchward run`" in job.output
    assert "is saved; exiting on SIGTERM" in job.output


@overlapped
def test_only_the_task_of_an_array_that_ran_out_of_time_is_requeued(job, expected):
    """The last task has the id of the whole array."""
    job.submit("torchward run --requeue -- python train.py checkpoints", "--array=0-1")
    job.wait_for_text("training\n", times=2)
    array, job.id = job.id, f"{job.id}_1"
    job.end_in(60)
    job.finish_after_requeue(expected)
    assert "resumed from step" in job.output
    job.id = f"{array}_0"
    job.wait_for_state("COMPLETED", restarts=0)
    assert job.output.count(expected) == 2


@overlapped
def test_the_requeue_waits_for_another_job_of_the_allocation(job, expected):
    quick = "torchward run --resume quick --requeue --stop-before 70s -- python train.py"
    job.submit(
        f"{quick} &\ntorchward run --resume slow --requeue --stop-before 50s -- python train.py slow-steps & wait"
    )
    job.wait_for_text("training\n", times=2)
    job.end_in(100)
    job.cancel_after_requeue()
    assert job.output.partition("DUE TO JOB REQUEUE")[0].count("; stopping on SIGTERM") == 2


@overlapped
def test_a_raised_time_limit_is_used_and_a_finished_job_is_not_requeued(job, expected):
    job.submit(f"exec {RUN} --resume state --requeue --stop-before 29m -- python train.py", "--time=31")
    job.wait_for_text("training\n")
    job.slurm.shell(f"scontrol update job={job.id} TimeLimit=90")
    job.wait_for_text("the time limit is now in")
    wait_for(lambda: time.time() > (job.folder / "job.sh").stat().st_mtime + 130, "the first limit", PATIENCE_SECONDS)
    (job.folder / "hurry").touch()
    job.wait_for_state("COMPLETED", restarts=0)
    assert expected in job.output
    assert not re.search("stopping|requeuing|warning", job.output)


@overlapped
def test_scancel_saves_the_job_and_never_requeues_it(job, expected):
    job.submit(f"exec {RESUMABLE}")
    job.wait_for_text("training\n")
    job.slurm.shell(f"scancel {job.id}")
    job.wait_for_state("CANCELLED", restarts=0)
    assert job.stopped == (143, {"reason": "cancelled", "requeued": False})
    assert "stopping on SIGTERM" in job.output
    assert "The job was cancelled" in job.output


@overlapped
def test_a_signal_from_scancel_is_no_time_limit(job, expected):
    job.submit(f"srun {RESUMABLE}")
    job.wait_for_text("training\n")
    job.slurm.shell(f"scancel --signal=USR1 {job.id}")
    job.wait_for_state("FAILED", restarts=0)
    assert job.stopped == (138, None)


@overlapped
def test_the_warning_that_a_script_asks_slurm_for_is_a_time_limit(job, expected):
    job.submit(f"#SBATCH --signal=USR1@300\nsrun {RESUMABLE}")
    job.wait_for_text("training\n")
    job.end_in(300)
    job.cancel_after_requeue()
    assert job.stopped == (138, {"reason": "time limit", "requeued": True})


def preempt(job, partition, launcher):
    job.submit(f"{launcher} {RESUMABLE}", f"--partition={partition}")
    job.wait_for_text("training\n")
    job.slurm.preempt(partition)
    job.cancel_after_requeue()
    assert job.stopped == (143, {"reason": "preempted", "requeued": True})
    assert "stopping on SIGTERM" in job.output
    assert "The job was preempted" in job.output


@overlapped
def test_a_preemption_with_grace_time_needs_no_signal(job, expected):
    preempt(job, "graceful", "")


@overlapped
def test_a_job_that_a_preemption_has_cancelled_is_requeued(job, expected):
    preempt(job, "sudden", "exec")


@overlapped
def test_a_job_that_a_preemption_has_requeued_is_not_requeued_again(job, expected):
    preempt(job, "requeuing", "srun")


@overlapped
def test_an_ordinary_bug_is_not_requeued(job, expected):
    job.submit(f"{RESUMABLE} bug")
    job.wait_for_state("FAILED", restarts=0)
    assert job.stopped == (1, None)
    assert "not requeuing: the job or its last save failed" in job.output


@overlapped
def test_an_allocation_without_progress_is_not_requeued(job, expected):
    """The job hangs. Its first allocation has saved an early step, and its second gets no further."""
    job.submit(f"{RESUMABLE} hang")
    job.wait_for_text("later snapshots")
    job.wait_for_text("training\n")
    job.end_in(45)
    job.wait_for_requeue()
    job.wait_for_text("training\n", times=2)
    job.end_in(45)
    job.wait_for_state("TIMEOUT", restarts=1)
    assert "not requeuing: the job made no progress" in job.output


@overlapped
def test_a_job_that_cannot_save_runs_to_its_limit_and_does_not_exit_0(job, expected):
    source = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(0)); print('training', flush=True)"
    job.submit(f'exec {RUN} --requeue -- python -c "{source}; time.sleep(3600)"', "--time=1")
    job.wait_for_state("TIMEOUT", restarts=0)
    assert job.stopped == (143, {"reason": "time limit", "requeued": False})
    assert "cannot save on request" in job.output
    assert "saving and stopping" not in job.output


SUBMIT = """
import submitit, submitted

executor = submitit.SlurmExecutor("logs", python={python!r})
executor.update_parameters(time=30, signal_delay_s=300, stderr_to_stdout=True)
print(executor.submit(submitted.{name}()).job_id)
"""
SUBMITTED = """
import submitit

class Train(submitit.helpers.Checkpointable):
    def __call__(self):
        import train

        return train.main()

class TrainWithCheckpoints(submitit.helpers.Checkpointable):
    def __call__(self):
        import train

        return train.main("checkpoints")

class Command(submitit.helpers.Checkpointable):
    def __call__(self):
        submitit.helpers.CommandFunction("torchward run --resume state -- python train.py".split())()
"""


def run_with_submitit(job, expected, name, python, seconds=300):
    """Return what the job printed before its requeue."""
    (job.folder / "submitted.py").write_text(SUBMITTED)
    job.id = job.slurm.run("python", "-c", SUBMIT.format(python=python, name=name), cwd=job.folder).stdout.strip()
    job.wait_for_text("training\n")
    job.end_in(seconds)
    job.finish_after_requeue(expected)
    assert "is rolled back" not in job.output
    return job.output.partition("Job completed")[0].rpartition("Starting with")[0]


def assert_resumed_from_the_stop(job, first_start):
    saved = re.findall(r"saved step (\d+) .*stopping on", first_start)
    assert saved == re.findall(r"resumed at step (\d+) .*exactly", job.output) != []
    assert "stopped for its time limit" in first_start


@overlapped
def test_a_submitit_job_saves_before_submitit_requeues_it(job, expected):
    python = "torchward run --resume state -- python"
    assert_resumed_from_the_stop(job, run_with_submitit(job, expected, "Train", python))


@overlapped
def test_a_command_under_submitit_saves_before_submitit_requeues_it(job, expected):
    assert_resumed_from_the_stop(job, run_with_submitit(job, expected, "Command", "python", 390))


@overlapped
def test_checkpoints_saves_before_submitit_requeues_it_without_run(job, expected):
    first_start = run_with_submitit(job, expected, "TrainWithCheckpoints", "python")
    step = re.search(r"step (\d+) is saved", first_start.partition("Requeued job")[0])[1]
    assert f"resumed from step {step} " in job.output
