from collections.abc import Iterator

from torchward.causes.cause import Cause
from torchward.causes.situation import Situation
from torchward.findings import Fix


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.on("kubernetes"):
        yield Fix(
            "Mount a PersistentVolumeClaim there.", "volumes: [{name: ckpt, persistentVolumeClaim: {claimName: CLAIM}}]"
        )
    elif situation.on("docker", "compose"):
        inside = situation.folder if (situation.path or "").startswith("/") else "/checkpoints"
        yield Fix(
            "Mount a folder of the host there (in Compose, under `volumes:`).", f"docker run -v /host/ckpt:{inside} ..."
        )
    elif situation.on("colab"):
        yield Fix("Mount Google Drive, and save under /content/drive.", 'google.colab.drive.mount("/content/drive")')
    elif situation.on("kaggle"):
        yield Fix("Save under /kaggle/working, and save a version of the notebook.")
    elif situation.on("slurm", "lsf"):
        yield Fix("Save to the cluster's shared file system: the next job may start on another node.")
    else:
        yield Fix("Save to a disk that outlives the job and the machine's next restart.")


CAUSE = Cause(
    id="ephemeral-storage",
    summary="The checkpoint folder will vanish with the job's container, session or node.",
    explanation="""Saves succeed, but they go to memory, to a container's own layer, or to a node's temporary disk. The
    failure that they were meant to survive takes them with it.""",
    signs=(),
    fixes=_fixes,
    restart_helps=False,
)
