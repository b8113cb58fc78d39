from collections.abc import Iterator
from errno import EACCES, EPERM

from torchward.causes import Cause, Fix, Situation, Trait
from torchward.causes.signs import EXECUTING, NO_FRAMES, RAISED, SAVING, Priority, certain, errno, likely, winerror
from torchward.causes.storage import SHARED_MEMORY, move_cache

_NOT_A_FILE = (
    "(publickey",
    "socket",
    "bind",
    "docker daemon",
    "ptrace",
    "ibv_",
    "sched_setaffinity",
    "set_mempolicy",
    "Client Error",
    "HTTPError",
    "HTTP Error",
    "403 Forbidden",
    "403: Forbidden",
    "401 Unauthorized",
    "error 403",
    "status 403",
    "(403)",
    "PERMISSION_ERROR",
    "PERMISSION_DENIED",
    "PermissionDenied: 403",
    "CommError",
    "AccessDenied",
    "<Response [40",
    winerror(32),
    EXECUTING,
)


def _fixes(situation: Situation) -> Iterator[Fix]:
    if situation.says("/dev/shm", "shm_open", "shared memory") or situation.raised_in("synchronize.py"):
        yield Fix("Let every user write to /dev/shm, as is usual.", situation.shell("sudo chmod 1777 /dev/shm"))
        return
    if situation.on("windows"):
        yield Fix(
            "Check that the path is a file, not a folder, and that you may write it.", situation.shell("icacls {file}")
        )
        yield Fix("Close any program that has it open, and keep the folder out of OneDrive and antivirus scans.")
        return
    yield from move_cache(situation, "in a folder that you may write", "/tmp")
    if situation.job.in_notebook:
        yield Fix("Your variables are still in memory, so do not restart the kernel.")
    yield Fix(
        "Use a folder of your own, or get access to this one from its owner.", situation.shell("ls -ld {folder}; id")
    )
    if situation.on("kubernetes"):
        yield Fix("Set the pod's securityContext.fsGroup, so that its user may write to the volume.")
    elif situation.on("docker", "compose"):
        yield Fix("If it is a mounted folder of yours, give `docker run` your own user.", '--user "$(id -u):$(id -g)"')


CAUSE = Cause(
    id="permission-denied",
    summary="The job's user may not write or read that path.",
    explanation="""The file, or a folder above it, belongs to another user or lacks the needed permission. In a
    container, libraries put their caches in `/.cache` if the user has no home folder. Windows gives the same error for
    opening a folder as a file.""",
    signs=(
        certain(errno(13), given=(RAISED,), unless=_NOT_A_FILE),
        certain("kind: PermissionDenied"),
        likely(
            errno(13),
            "problem when trying to write in your cache folder",
            unless=_NOT_A_FILE,
            priority=Priority.LAST_RESORT,
        ),
        likely(errno(13), given=SHARED_MEMORY),
        likely(errno(1), given=("PermissionError", "OSError", SAVING), unless=(*_NOT_A_FILE, "killpg", "ulimit")),
        likely(
            winerror(5),
            "open file failed with error code: 5",
            "PermissionError at * when downloading",
            unless=("->",),
            or_else=("file-locked",),
        ),
        likely("Errno 1] Operation not permitted", during=(NO_FRAMES,), priority=Priority.LAST_RESORT),
    ),
    fixes=_fixes,
    traits=Trait.REFUSED_WRITE | Trait.SINGLE_FILE,
    errnos=(EACCES, EPERM),
    inspect="folder",
)
