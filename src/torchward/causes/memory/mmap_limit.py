from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation
from torchward.causes.signs import SHARING, likely


def _fixes(situation: Situation) -> Iterator[Fix]:
    yield Fix("Clone any tensor that you keep from a batch, and send a few large tensors rather than many small ones.")
    where = " on the container's host" if situation.on("docker", "compose", "kubernetes") else ""
    yield Fix(f"Or raise the limit{where}.", situation.shell("sudo sysctl -w vm.max_map_count=1048576"))


CAUSE = Cause(
    id="mmap-limit",
    summary="A process has as many memory mappings as Linux allows.",
    explanation="""Each tensor that is shared between processes is one memory mapping, and `vm.max_map_count` is often
    65,530. Beyond that, even a tiny mapping fails with an out-of-memory error, however much memory is free.""",
    signs=(
        likely(
            "unable to mmap # bytes from file </torch_",
            "unable to mmap # bytes from file <filename not specified>",
            or_else=("host-oom",),
        ),
        likely("unable to mmap", during=(SHARING,), or_else=("host-oom",)),
        likely("unable to mmap memory: you tried to mmap 0GB", "vm.max_map_count * too low"),
    ),
    fixes=_fixes,
    confirm=lambda situation: Fix(
        "While the job runs, compare its mappings with the limit.",
        situation.shell("wc -l /proc/$(pgrep -o python)/maps; sysctl vm.max_map_count"),
    ),
)
