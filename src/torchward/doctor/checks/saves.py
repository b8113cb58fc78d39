"""Does the checkpoint folder's file system allow the steps of a save, and what does a finished save promise there?"""

from torchward.doctor.check import AT_RISK, MAY_FAIL, Check, skipped
from torchward.doctor.facts.folder import FolderFacts
from torchward.findings import Fix


def check_saves(folder: FolderFacts) -> Check:
    if (works := folder.abilities) is None:
        return skipped("saves", "not tried")
    system, name = folder.file_system, folder.file_system.name or "the file system"
    if refused := [step for step in ("overwrite", "delete") if not getattr(works, step)]:
        check = Check("saves", f"{name} refuses to {' or '.join(refused)} a file", "write")
        losses = {"overwrite": "a second save under one name fails", "delete": "no checkpoint is pruned"}
        summary = f"In {folder.path}, {', and '.join(losses[step] for step in refused)}."
        advice = "Allow that in the mount's options, or in the bucket's permissions."
        if system.source == "mountpoint-s3":
            advice = f"Mount the bucket with {' '.join(f'--allow-{step}' for step in refused)}."
        return check.with_own_fixes("permission-denied", MAY_FAIL, summary, [Fix(advice)])
    if system.uploads_later:
        return _uploads_later(folder, name)
    if not works.lock:
        check = Check("saves", f"{name} has no locks", "flock")
        fixes = [Fix("Give each job a folder of its own.")]
        if system.type == "lustre":
            fixes.append(Fix("Ask for the file system to be mounted with `-o flock`."))
        summary = f"Nothing keeps a second job out of {folder.path}."
        return check.with_own_fixes("file-locked", MAY_FAIL, summary, fixes)
    if not works.rename:
        return Check("saves", f"{name} has no rename: torchward saves on a local disk, and then copies the file there")
    return Check("saves", "rename, overwrite and lock work" + "; a lock holds on this machine only" * system.is_bucket)


def _uploads_later(folder: FolderFacts, name: str) -> Check:
    check = Check("saves", f"{folder.space.mount} is a mount of {name}", "findmnt")
    summary = f"A save in {folder.path} may return before it is uploaded, and is lost if the machine stops until then."
    details = ["Nothing tells when an upload has ended, or that it has failed because the store is full."]
    fixes = [Fix("Keep at least 2 checkpoints, as `Checkpoints` does here, and save less often than an upload takes.")]
    if folder.file_system.keeps_trash:
        details.append("A deleted or replaced file counts against the quota until the trash is emptied.")
        fixes.append(Fix("Before the runtime ends, wait for the uploads:", "google.colab.drive.flush_and_unmount()"))
    else:
        fixes.append(Fix("Or mount with `--vfs-cache-mode off`, where a save waits for its upload."))
    return check.with_own_fixes("ephemeral-storage", AT_RISK, summary, fixes, details=details)
