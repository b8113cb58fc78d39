from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation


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
        yield Fix("Save to a disk that persists after the job ends and the machine restarts.")


CAUSE = Cause(
    id="ephemeral-storage",
    summary="The checkpoint folder will be deleted with the job's container, session or node.",
    explanation="""Saves succeed, but they go to memory, to a container's writable layer, or to a node's temporary disk.
    They will be lost in the same failure that they are meant to protect against.""",
    signs=(),
    fixes=_fixes,
)
