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


def _enlarge(situation: Situation) -> Iterator[Fix]:
    gib = max(_USUAL_GIB, -(-2 * (situation.needed or 0) // 2**30))
    if situation.on("kubernetes"):
        yield Fix("Give the pod a larger /dev/shm.", _KUBERNETES.format(gib=gib))
    elif situation.on("compose"):
        yield Fix("Give the service a larger /dev/shm in its Compose file.", f"shm_size: {gib}gb")
    elif situation.on("slurm", "lsf"):
        leftovers = situation.shell("df -h /dev/shm; ls -l /dev/shm")
        yield Fix("Ask for more memory, and look for files that dead jobs left behind.", leftovers)
    else:
        if situation.on("docker") or not situation.is_here:
            yield Fix(
                "In Docker, give `docker run` a larger /dev/shm, or the host's with --ipc=host.", f"--shm-size={gib}g"
            )
            yield Fix("With Compose, set it for the service.", f"shm_size: {gib}gb")
        if not situation.on("docker", "windows", "macos"):
            where = "Remount /dev/shm" if situation.is_here else "Outside a container, remount it"
            yield Fix(
                f"{where} with a larger size.", situation.shell("sudo mount -o remount,size={gib}G /dev/shm", gib=gib)
            )


def _fixes(situation: Situation) -> Iterator[Fix]:
    in_nccl = "nccl" in situation.message.lower()
    if in_nccl:
        text = "Keep NCCL out of /dev/shm, at some cost in speed."
        avoid = list(situation.set_variables(text, NCCL_SHM_DISABLE="1"))
    else:
        avoid = [Fix("Hold fewer batches at once: lower num_workers, prefetch_factor or the batch size.")]
    if situation.on("sagemaker", "vertex", "colab", "kaggle"):
        yield from avoid
        yield Fix("/dev/shm cannot be enlarged on this platform, except by choosing a larger machine.")
    elif in_nccl and not situation.says("No space", "fallocate", "failed to extend") and not situation.is_here:
        yield from (*avoid, *_enlarge(situation))  # NCCL says the same when it cannot register the segment with CUDA.
    else:
        yield from (*_enlarge(situation), *avoid)
    if in_nccl or situation.under_run:
        return
    if not situation.on("colab", "kaggle", "notebook"):
        yield Fix("Or start the job with `torchward run --` before its command. That passes batches without /dev/shm.")
    elif not situation.job.in_notebook:
        yield Fix("Or let torchward pass batches without /dev/shm.", "%load_ext torchward")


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
    confirm=lambda situation: Fix("See how large /dev/shm is where the job runs.", situation.shell("df -h /dev/shm")),
    means_on={"macos": "native-crash"},  # It has no /dev/shm.
    traits=Trait.BREAKS_PROCESS,
    runs_out_of=("shm",),
    inspect="shared-memory",
)
