"""A failed write as a finding: the true errno, the place, and how much was missing."""

import errno
import os
from contextlib import suppress

from torchward import causes
from torchward.findings import Evidence, Finding, SaveError
from torchward.findings.units import format_size
from torchward.host.limits import rlimit
from torchward.host.mounts import space_at
from torchward.host.platforms import current_platforms

NO_SPACE = frozenset({errno.ENOSPC, errno.EDQUOT})

CAUSES_OF_ERRNO = {
    errno.ENOSPC: "disk-full",
    errno.EDQUOT: "disk-quota",
    errno.EFBIG: "file-too-large",
    errno.EROFS: "read-only-filesystem",
    errno.EACCES: "permission-denied",
    errno.EPERM: "permission-denied",
    errno.ENOENT: "missing-directory",
    errno.ENOTDIR: "missing-directory",
    errno.EIO: "storage-io-error",
    errno.ESTALE: "storage-io-error",
    errno.ENOTCONN: "storage-io-error",
    errno.EBUSY: "file-locked",
    errno.ETXTBSY: "file-locked",
    errno.EMFILE: "fd-exhausted",
    errno.ENFILE: "fd-exhausted",
    errno.ENOMEM: "host-oom",
}
_WINDOWS_LOCKED = (32, 33, 1224)  # A sharing violation, a lock violation, a mapped section.


def describe_failure(code: int, path: str, *, needed: int | None = None, rank: int | None = None) -> Finding | None:
    """Why saving `needed` bytes to `path` failed with errno `code`; None if that is no fault of the machine.

    Call it once the draft is gone, so that the free space is what the next attempt would find.
    """
    if (cause := CAUSES_OF_ERRNO.get(code)) is None:
        return None
    summary = f"Saving {path} failed: {os.strerror(code)}."
    details, mount, available = [], None, None
    if code in NO_SPACE | {errno.EROFS}:
        with suppress(OSError):
            space = space_at(path)
            mount, available = space.mount, space.free
            if code == errno.ENOSPC and space.free_inodes == 0:
                cause, needed, available = "inodes-exhausted", None, None
                summary = f"{mount} ran out of inodes while saving {path}: {os.strerror(code)}."
                details.append(f"{format_size(space.free)} free, but no room for another file")
            elif code == errno.ENOSPC:
                summary = f"{mount} ran out of space while saving {path}: {os.strerror(code)}."
    if cause == "disk-quota":
        available = None  # The file system's free space says nothing of a quota.
    if cause == "file-too-large":
        available = rlimit("FSIZE").soft
    amounts = [] if needed is None else [f"needs {_exactly(needed)}"]
    if available is not None and cause in ("disk-full", "file-too-large"):
        amounts.append(f"{_exactly(available)} {'free' if cause == 'disk-full' else 'allowed by ulimit -f'}")
    if amounts and cause in ("disk-full", "disk-quota", "file-too-large"):
        details.append(", ".join(amounts))
    return causes.finding(
        cause,
        summary,
        situation=causes.Situation(current_platforms(), path=path, mount=mount, needed=needed, available=available),
        details=details,
        evidence=[Evidence("save", f"OSError: {OSError(code, os.strerror(code), path)}", rank=rank)],
    )


def save_error(error: OSError, path: str, *, needed: int | None = None, rank: int | None = None) -> SaveError:
    """`error` as the library raises it: with the path that was asked for, and the finding."""
    code = errno.EBUSY if getattr(error, "winerror", None) in _WINDOWS_LOCKED else error.errno or errno.EIO
    failure = SaveError(code, error.strerror or str(error), path)
    finding = describe_failure(code, path, needed=needed, rank=rank)
    failure.findings = () if finding is None else (finding,)
    return failure


def _exactly(size: int) -> str:
    return format_size(size) if size < 1000 else f"{format_size(size)} ({size:,} bytes)"
