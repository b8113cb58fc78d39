"""Which of a scheduler's jobs this process belongs to, read from the environment."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ScheduledJob:
    """One start of a scheduler's job, as one of its nodes sees it.

    Attributes:
        scheduler: `slurm`.
        id: The job as the scheduler's commands name it: `4711`, or `4711_3` for a task of an array. It is the same
            on every node and after every requeue.
        cluster: Ids are unique only within a cluster. It may be empty.
        restarts: How often the job has been requeued before this start.
        step: The number of the `srun` within this start, or None in a batch script or an interactive shell.
        node: This node's name.
        node_index: This node's position among the `nodes` of the step or allocation, from 0.
        task: This task's position among the `tasks` of the step, from 0.
    """

    scheduler: str
    id: str
    cluster: str
    restarts: int
    step: int | None
    node: str
    node_index: int
    nodes: int
    task: int
    tasks: int

    @property
    def key(self) -> str:
        """Names the job on all its nodes and across its requeues. One job may run several commands."""
        return f"{self.scheduler}:{self.cluster}:{self.id}"


_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers its batch, external and interactive steps from here up.


def scheduled_job(environ: Mapping[str, str] = os.environ) -> ScheduledJob | None:
    """Return the job that this process runs in, or None outside a scheduler. It starts no command."""

    def number(name: str, default: int = 0) -> int:
        value = environ.get(f"SLURM_{name}", "")
        return int(value) if value.isascii() and value.isdecimal() and len(value) < 20 else default

    if not (job := number("JOB_ID")):
        return None
    array, index, step = number("ARRAY_JOB_ID"), number("ARRAY_TASK_ID", -1), number("STEP_ID", _FIRST_SPECIAL_STEP)
    in_step = step < _FIRST_SPECIAL_STEP
    return ScheduledJob(
        scheduler="slurm",
        id=f"{array}_{index}" if array and index >= 0 else str(job),
        cluster=environ.get("SLURM_CLUSTER_NAME", ""),
        restarts=number("RESTART_COUNT"),
        step=step if in_step else None,
        node=environ.get("SLURMD_NODENAME") or socket.gethostname(),
        node_index=number("NODEID"),
        nodes=number("STEP_NUM_NODES" if in_step else "JOB_NUM_NODES", 1),
        task=number("PROCID") if in_step else 0,
        tasks=number("STEP_NUM_TASKS", 1) if in_step else 1,
    )
