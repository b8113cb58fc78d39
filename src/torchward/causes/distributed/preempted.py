from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import IN_WORKER, STOPPING_WORKERS, Priority, certain, likely, signal
from torchward.causes.situation import STOP_REASONS, StopReason, resume_by_hand, use_resume
from torchward.findings.patterns import lazy_compile

_AFTER_A_FAILURE = "DUE TO TASK FAILURE"
_WATCHERS = ("nvidia-smi", "tensorboard", "nohup nvidia-smi", "nohup tensorboard", "watch")
_RANK_REPORTS = ("failed (exitcode", "process # terminated with")
_WORDS: dict[StopReason, tuple[str, ...]] = {
    "terminal closed": ("SIGHUP", "Hangup", "signal: 1 ", "Received 1 ", "signal 1 ", "via 1,"),
    "time limit": (
        *("TIME LIMIT", "time limit", "TIMEOUT", "timed-out", "timed out and", "RUNLIMIT", "walltime", "h_rt"),
        *("DeadlineExceeded", "specified deadline", "MaxRuntimeExceeded", "maximum execution time"),
    ),
    "node failure": ("NODE FAILURE", "NODE_FAIL", "Node failure"),
    "preempted": ("PREEMPT", "Preempt", "preempted"),
    "requeued": ("JOB REQUEUE", "TERM_REQUEUE"),
    "cancelled": ("TERM_OWNER", "TERM_ADMIN"),
}
# Slurm writes the same of a step when `srun` ends it after a failure.
_JOB_CANCELLED = lazy_compile(r"JOB \d+ (?:ON \S+ )?CANCELLED AT")


def _reason(situation: Situation) -> StopReason | None:
    text = f"{situation.message} ".replace("\n", " ")
    logged = next((reason for reason, words in _WORDS.items() if any(word in text for word in words)), None)
    return situation.stop_reason or logged or ("cancelled" if _JOB_CANCELLED.search(text) else None)


def _details(situation: Situation) -> Iterator[str]:
    if situation.stop_reason is None and (reason := _reason(situation)):
        yield STOP_REASONS[reason]


def _fixes(situation: Situation) -> Iterator[Fix]:
    reason, saves = _reason(situation), situation.job.saves_on_request
    if reason == "terminal closed":
        why = "nohup is not enough for torchrun, which handles SIGHUP itself and passes it on to its ranks."
        yield Fix(f"Start it inside tmux. {why}", "tmux new")
    elif situation.on("slurm") and reason != "cancelled" and not situation.uses("--requeue"):
        options = ("--requeue",) if saves else ("--resume", situation.state_folder, "--requeue")
        how = "this:" if situation.under_run else f"`torchward run {' '.join(options)} --` before its command."
        yield Fix(
            "To have the job saved and requeued at its time limit or a preemption, add `#SBATCH --requeue "
            f"--open-mode=append` to the batch script, and start the job with {how}",
            situation.rerun(*options),
        )
        saves = True
    elif situation.on("kubernetes") and reason != "time limit":
        yield Fix("Give the pod time to save when it is told to stop.", "terminationGracePeriodSeconds: 120")
    if reason == "time limit" and situation.on("slurm"):
        yield Fix("Ask for more time, if the partition allows it.", "#SBATCH --time=2-00:00:00")
    elif reason in (None, "time limit") and situation.on("lsf"):
        yield Fix("Ask for more time, and for a warning before the end.", "#BSUB -W 48:00 -wa USR1 -wt 2")
    yield from resume_by_hand(situation)
    if not saves:
        yield from use_resume(situation)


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
            # torchrun passes on the signal that it got. It sends SIGTERM after a rank's failure too, but never these.
            "closing signal SIGHUP",
            "closing signal SIGUSR",
            "got signal: Signals.SIGHUP",
            "Unable to shutdown process # via 1,",
            "Unable to shutdown process # via Signals.SIGHUP",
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
