"""What `run` does under a scheduler. `scheduler.py` is the interface, and `allocation.py` holds the decisions."""

from torchward.host.platforms import current_platforms
from torchward.host.scheduled_job import scheduled_job
from torchward.supervisor.context import RunContext
from torchward.supervisor.schedulers.scheduler import Scheduler

__all__ = ["Scheduler", "scheduler_for"]


def scheduler_for(context: RunContext) -> Scheduler:
    """Return the scheduler that `run` is under. Only that one's module is imported."""
    if job := scheduled_job():
        from torchward.supervisor.schedulers import slurm, submitit

        return submitit.scheduler_for(context, job) or slurm.Slurm(context, job)
    if "kubernetes" in current_platforms():
        from torchward.supervisor.schedulers.kubernetes import Kubernetes

        return Kubernetes(context)
    return Scheduler(context)
