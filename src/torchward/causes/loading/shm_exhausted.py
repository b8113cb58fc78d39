from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import IN_WORKER, SHARING, Priority, certain, errno, likely, possible, signal
from torchward.causes.storage import SHARED_MEMORY

_USUAL_GIB = 8
_OTHER_REASONS = (errno(24), errno(23), errno(13), errno(30), errno(27), "Couldn't open shared")
_KUBERNETES = """volumes: [{{name: shm, emptyDir: {{medium: Memory, sizeLimit: {gib}Gi}}}}]
volumeMounts: [{{name: shm, mountPath: /dev/shm}}]"""


def _details(situation: Situation) -> Iterator[str]:
    if "Allocator.c" in situation.message:
        yield "The file is in /dev/shm. The long path in the message is only where torch was compiled."


def _fixes(situation: Situation) -> Iterator[Fix]:
    gib = max(_USUAL_GIB, -(-2 * (situation.needed or 0) // 2**30))
    if situation.on("kubernetes"):
        yield Fix("Give the pod a larger /dev/shm.", _KUBERNETES.format(gib=gib))
    elif situation.on("compose"):
        yield Fix("Give the service a larger /dev/shm in its Compose file.", f"shm_size: {gib}gb")
    elif situation.on("slurm", "lsf"):
        yield Fix(
            "Ask for more memory, and look for files that dead jobs left behind.", "df -h /dev/shm; ls -l /dev/shm"
        )
    elif not situation.on("colab", "kaggle"):
        yield Fix(
            "In Docker, enlarge /dev/shm, or share the host's with --ipc=host.", f"docker run --shm-size={gib}g ..."
        )
        yield Fix("With Compose, set it for the service.", f"shm_size: {gib}gb")
        if not situation.on("docker", "windows", "macos"):
            yield Fix(
                "Outside a container, remount it with a larger size.", f"sudo mount -o remount,size={gib}G /dev/shm"
            )
    if "nccl" in situation.message.lower():
        yield Fix("Or, at some cost in speed, keep NCCL out of /dev/shm.", "export NCCL_SHM_DISABLE=1")
    elif situation.on("colab", "kaggle", "notebook"):
        yield Fix("Or let torchward pass batches without /dev/shm.", "%load_ext torchward")
    else:
        yield Fix("Or let torchward pass batches without /dev/shm.", "torchward run -- python train.py")
    yield Fix("Or hold fewer batches at once: lower num_workers, prefetch_factor or the batch size.")


CAUSE = Cause(
    id="shm-exhausted",
    summary="/dev/shm, where processes share batches, is too small or full.",
    explanation="""DataLoader workers pass their batches through `/dev/shm`, and NCCL keeps buffers there. Docker and
    Kubernetes give a container only 64 MB of it by default. The job then dies of a bus error or a failed write, or
    hangs.""",
    signs=(
        certain(errno(28), given=SHARED_MEMORY),
        certain(signal("BUS"), during=(IN_WORKER,)),
        certain(
            "unable to write to file </torch_",
            "unable to allocate shared memory(shm)",
            "Unexpected bus error encountered in worker",
            "workers are out of shared memory",
            "caused by insufficient shared memory",
            "failed to extend /dev/shm",
            unless=_OTHER_REASONS,
        ),
        likely(
            "Error while * shared memory segment",
            "NCCL WARN Call to posix_fallocate failed",
            "unable to resize file </torch_",
            "unable to resize file <filename not specified>",
            "Insufficient space in /dev/shm",
            "Not enough space in /dev/shm",
            "exceeds /dev/shm size",
            "100% /dev/shm",
            unless=_OTHER_REASONS,
            priority=Priority.SIDE_EFFECT,
        ),
        likely(errno(12), during=(SHARING,), unless=("mmap",), or_else=("host-oom",)),
        likely(signal("BUS"), or_else=("worker-crash", "storage-io-error"), priority=Priority.SIDE_EFFECT),
        likely(errno(38), during=(SHARING,)),
        possible("ncclSystemError", "NCCL error * unhandled system error", or_else=("network-fault",)),
    ),
    fixes=_fixes,
    details=_details,
    confirm=lambda situation: Fix("See how large /dev/shm is where the job runs.", "df -h /dev/shm"),
    traits=Trait.BREAKS_PROCESS,
    runs_out_of=("shm",),
    inspect="shared-memory",
)
