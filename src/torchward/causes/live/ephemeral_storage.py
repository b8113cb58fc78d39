from collections.abc import Iterator

from torchward.causes import Cause, Fix, Situation


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.on("sagemaker"):
        yield Fix("Save under /opt/ml/checkpoints, and give the estimator a checkpoint_s3_uri.")
    elif situation.on("vertex"):
        yield Fix("Save to the bucket that AIP_CHECKPOINT_DIR names, which is mounted under /gcs.")
    elif situation.on("colab"):
        yield Fix("Mount Google Drive, and save under /content/drive.", 'google.colab.drive.mount("/content/drive")')
    elif situation.on("kaggle"):
        yield Fix("Save under /kaggle/working, and save a version of the notebook.")
    elif situation.on("slurm", "lsf"):
        yield Fix("Save to the cluster's shared file system: the next job may start on another node.")
    elif situation.on("kubernetes"):
        yield Fix("Mount a PersistentVolumeClaim there, in the pod's `volumes` and `volumeMounts`.")
    elif situation.on("docker", "compose"):
        inside = (situation.path or "").rstrip("/")
        option = f'-v "$PWD/checkpoints":{situation.quoted(inside)}' if inside.startswith("/") else None
        yield Fix("Mount a folder of the host there, with -v for `docker run` or `volumes:` in Compose.", option)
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
