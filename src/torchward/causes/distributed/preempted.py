from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.cause import RESUME_BY_HAND, USE_RESUME
from torchward.causes.signs import IN_WORKER, STOPPING_WORKERS, Priority, certain, likely, signal

_AFTER_A_FAILURE = "DUE TO TASK FAILURE"
_WATCHERS = ("nvidia-smi", "tensorboard", "nohup nvidia-smi", "nohup tensorboard", "watch")
_RANK_REPORTS = ("failed (exitcode", "process # terminated with")


def _hung_up(situation: Situation) -> bool:
    return any(word in f"{situation.message} " for word in ("SIGHUP", "Hangup", "signal: 1 ", "Received 1 "))


def _timed_out(situation: Situation) -> bool:
    return any(
        word in situation.message
        for word in ("TIME LIMIT", "RUNLIMIT", "walltime", "DeadlineExceeded", "TIMEOUT", "time limit", "timed-out")
    )


def _details(situation: Situation) -> Iterator[str]:
    if _hung_up(situation):
        yield "The signal was SIGHUP: the job's terminal or SSH session closed."
    elif _timed_out(situation):
        yield "It reached its time limit."
    elif any(word in situation.message for word in ("NODE FAILURE", "NODE_FAIL", "Node failure")):
        yield "One of its nodes failed."


def _fixes(situation: Situation) -> Iterator[Fix]:
    if _hung_up(situation):
        yield Fix("Start it inside tmux. nohup is not enough, since torchrun handles that signal itself.", "tmux new")
    elif situation.on("slurm"):
        if _timed_out(situation):
            yield Fix("Ask for more time. For example:", "#SBATCH --time=2-00:00:00")
        yield Fix(
            "Have Slurm warn the job in time to save. It must run under srun and handle SIGUSR1.",
            "#SBATCH --signal=USR1@120 --requeue",
        )
    elif situation.on("lsf"):
        yield Fix("Ask for more time, and for a warning before the end.", "#BSUB -W 48:00 -wa USR1 -wt 2")
    elif situation.on("kubernetes"):
        yield Fix("Give the pod time to save when it is told to stop.", "terminationGracePeriodSeconds: 120")
    yield Fix(RESUME_BY_HAND, f"torchward latest {situation.checkpoints}")
    yield USE_RESUME


CAUSE = Cause(
    id="preempted",
    summary="The job was stopped from outside.",
    explanation="""A scheduler ended the job at its time limit or for a job with higher priority, its machine was
    reclaimed, or its terminal closed. Nothing in the job failed, and it can resume from its last checkpoint. `torchward
    run` passes the signal on and leaves the deadline to the scheduler: it kills a job that is still saving only if you
    set `--grace`.""",
    signs=(
        certain(
            "DUE TO TIME LIMIT",
            "DUE TO PREEMPTION",
            "DUE TO JOB REQUEUE",
            "DUE TO NODE FAILURE",
            "State: TIMEOUT",
            "State: PREEMPTED",
            "TIMEOUT 0:0",
            "PREEMPTED 0:0",
            "NODE_FAIL #:#",
            "srun: error: Node failure on",
            "has exceeded its time limit and its allocation",
            "Job not requeued because: timed-out",
            "actor's node was preempted",
            "TERM_RUNLIMIT",
            "TERM_CPULIMIT",
            "TERM_PREEMPT",
            "TERM_REQUEUE",
            "TERM_ADMIN",
            "job killed: walltime",
            "Reason: DeadlineExceeded",
            "Reason: Preempt",
            "Preempted by * on node",
            "Preempted in order to admit",
            "terminated in response to imminent node shutdown",
            "compute.instances.preempted",
            "Spot instance * interrupt",
            "Spot instance * terminat",
            "MaxRuntimeExceeded",
            "Job was active longer than specified deadline",
            "Pod was active on the node longer than the specified deadline",
            "has exceeded the maximum execution time",
            "The runner has received a shutdown signal",
            priority=Priority.SIDE_EFFECT,
        ),
        certain(signal("TERM"), signal("HUP"), given=_RANK_REPORTS, priority=Priority.SIDE_EFFECT),
        likely(
            signal("HUP"),
            signal("USR1"),
            signal("USR2"),
            signal("XCPU"),
            "JOB # ON * CANCELLED AT",
            "JOB # CANCELLED AT",
            "TERM_OWNER",
            "Handling auto-requeue signal",
            "Job is timed out and will be requeued",
            "SIGTERMException",
            "qmaster enforced h_rt",
            unless=(_AFTER_A_FAILURE,),
            priority=Priority.SIDE_EFFECT,
        ),
        likely("Job allocation # has been revoked", unless=("Relinquishing",), priority=Priority.SIDE_EFFECT),
        likely(
            signal("TERM"),
            "STEP # ON * CANCELLED AT",
            "STEP # CANCELLED AT",
            given=("got signal", "death signal", "Received", "CANCELLED"),
            unless=(_AFTER_A_FAILURE,),
            or_else=("peer-lost",),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            signal("TERM"),
            during=(IN_WORKER,),
            unless=(STOPPING_WORKERS,),
            or_else=("worker-crash",),
            priority=Priority.SIDE_EFFECT,
        ),
        likely(
            signal("TERM"),
            "Job step aborted: Waiting up to",
            unless=(STOPPING_WORKERS, *(f"Terminated {watcher}" for watcher in _WATCHERS)),
            priority=Priority.LAST_RESORT,
        ),
    ),
    fixes=_fixes,
    details=_details,
    restart_helps=True,
    traits=Trait.STOP_REQUEST,
)
