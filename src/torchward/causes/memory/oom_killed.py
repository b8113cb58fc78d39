from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.memory import more_memory
from torchward.causes.signs import Priority, certain, likely, possible, signal


def _confirm(situation: Situation) -> Fix:
    if situation.on("slurm"):
        command = "sacct --format=JobID,State,MaxRSS,ReqMem"
    elif situation.on("kubernetes"):
        command = "kubectl describe pods | grep -E '^Name:|OOMKilled'"
    elif situation.on("docker", "compose"):
        command = "docker inspect $(docker ps -lq) | grep OOMKilled"
    elif situation.on("macos"):
        command = "log show --last 1h --predicate 'eventMessage contains \"memorystatus\"'"
    else:
        command = "sudo dmesg -T | grep -i 'killed process'"
    return Fix("A killed job cannot log the reason. Confirm that it was memory.", situation.shell(command))


CAUSE = Cause(
    id="oom-killed",
    summary="A process was killed for using too much main memory (RAM, not the GPU's).",
    explanation="""When a machine, container or job exceeds its memory limit, the kernel or the scheduler sends SIGKILL
    to a large process, which cannot print anything first. The log shows only `Killed`, exit code 137 or -9, or a worker
    or rank that suddenly disappeared.""",
    signs=(
        certain(
            "Out of memory: Kill",
            "Memory cgroup out of memory",
            "invoked oom-killer",
            "oom-kill:constraint",
            "oom_reaper: reaped process",
            "Detected # oom-kill event",
            "Detected # oom_kill event",
            "killed by the cgroup out-of-memory handler",
            "srun: error: * Out Of Memory",
            "Exceeded job memory limit",
            "exceeded memory limit (",
            "exceeded virtual memory limit (",
            "State: OUT_OF_MEMORY",
            "OUT_OF_ME+",
            "OUT_OF_MEMORY 0:125",
            "TERM_MEMLIMIT",
            "PBS: job killed: *mem",
            "node was low on resource: memory",
            "killed due to the node running low on memory",
            "killed due to memory pressure",
            "RayOutOfMemoryError",
            "documentation on how to address the out of memory issue: https://docs.ray.io",  # How Ray's report ends.
            "reducing task parallelism by requesting more CPUs per task",
            "Memory on the node (IP: * exceeds the memory usage threshold",
            "OOM kill reason:",
            "ray.exceptions.OutOfMemoryError",
            "session crashed after using all available RAM",
            "tried to allocate more memory than is available",
            "Container killed * exceeding * memory limits",
            "Failed with result 'oom-kill'",
            "Runtime.OutOfMemory",
            "was sent SIGKILL! Perhaps out of memory",
            "OutOfMemoryError: Container killed due to memory usage",
            "Please use an instance type with more memory",
            "ran out-of-memory and exited with",
            "Job has gone over * memory limit",
            "due to memory pressure for",
            "Memory limit exceeded (#G)",
            "Memory limit exceeded (#Gi)",
            "sending SIG* to process # uid # * badness",
        ),
        certain("OOMKilled", "OOM Killed", unless=("OOMKilled: false",)),
        certain("killed by the OOM killer", unless=("common causes include",)),
        # Ray lists this first among the possible reasons for a lost worker.
        likely("common causes include: * OOM killer", or_else=("preempted",), priority=Priority.SIDE_EFFECT),
        likely(signal("KILL"), or_else=("preempted",), priority=Priority.SIDE_EFFECT),
        likely("Exceeded step memory limit", priority=Priority.LAST_RESORT),
        possible(
            "The kernel appears to have died",
            "Kernel died",
            "process pool was terminated abruptly",
            "subprocesses has abruptly died",
            "The Kernel crashed",
            "session crashed for an unknown reason",
        ),
        likely("tcmalloc: large alloc", given=("^C",), priority=Priority.SIDE_EFFECT),  # How Colab shows a kill.
    ),
    fixes=more_memory,
    confirm=_confirm,
    restart_helps=True,
    traits=Trait.MEMORY_KILL | Trait.BREAKS_PROCESS,
    runs_out_of=("cgroup-memory", "machine-memory"),
    inspect="memory",
)
