"""Will the checkpoint folder outlive the container, the node or a reboot?"""

import re
from dataclasses import replace

from torchward.doctor.check import AT_RISK, Check
from torchward.doctor.facts.folder import FolderFacts, situation_at
from torchward.doctor.facts.job import Job
from torchward.host.disks.mounts import Mount, is_within

_LAYERED = frozenset({"overlay", "aufs", "fuse-overlayfs", "fuse.fuse-overlayfs"})
# Container roots under other storage drivers and sandboxes. Outside a container these are ordinary disks.
_CONTAINER_ROOTS = frozenset({"btrfs", "zfs", "9p", "virtiofs"})
_LOCAL_DISKS = frozenset({"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs"})
_NODE_SCRATCH = ("/tmp", "/var/tmp", "/local", "/localscratch", "/lscratch")
_ANONYMOUS_VOLUME = re.compile(r"/volumes/[0-9a-f]{64}/_data(/|$)")


def check_lifetime(job: Job, folder: FolderFacts) -> Check:
    if folder.mount is None or (location := _temporary_location(job, folder.real_path, folder.mount)) is None:
        return Check("lifetime", f"no sign that {folder.path} is temporary")
    place, end = location
    situation = situation_at(job, replace(folder, path=folder.real_path))  # A volume is mounted by its full path.
    return Check("lifetime", f"{folder.path} is {place}", "findmnt").with_finding(
        "ephemeral-storage", AT_RISK, f"The checkpoints in {folder.path} will be lost {end}.", situation
    )


def _temporary_location(job: Job, path: str, mount: Mount) -> tuple[str, str] | None:
    """If the folder is temporary, return phrases for where it is and when it will be lost."""
    in_container = bool(job.platforms & {"docker", "compose", "kubernetes"})
    if mount.in_memory:
        owner = "container" if in_container else "machine"
        return f"in memory ({mount.type} on {mount.point})", f"when the {owner} stops"
    if "colab" in job.platforms and not mount.type.startswith(("fuse", "nfs")):
        return "on the Colab runtime's own disk", "when the runtime is recycled"
    if "/kubernetes.io~empty-dir/" in mount.root:
        return "in an emptyDir volume", "when the pod is evicted or deleted"
    if _ANONYMOUS_VOLUME.search(mount.root):
        return "in an anonymous volume", "if the container is removed with its volumes, as --rm does"
    if mount.point == "/" and (mount.type in _LAYERED or (in_container and mount.type in _CONTAINER_ROOTS)):
        end = "restarts" if "kubernetes" in job.platforms else "is removed"
        return f"in the container's own layer ({mount.type})", f"when the container {end}"
    is_scratch = mount.type in _LOCAL_DISKS and any(is_within(path, scratch) for scratch in _NODE_SCRATCH)
    if is_scratch and job.platforms & {"slurm", "lsf"}:
        return f"on this node's scratch disk ({mount.type} on {mount.point})", "if the job is requeued on another node"
    return None
