"""A failed write: its true errno, and a finding that says where it happened and how much room was missing."""

import errno
import os
from contextlib import suppress
from dataclasses import replace

from torchward import causes
from torchward.findings import Evidence, Finding, Fix, SaveError
from torchward.findings.units import format_size
from torchward.host.disks.mounts import space_at
from torchward.host.disks.room import with_disk_facts
from torchward.host.limits import rlimit
from torchward.host.platforms import current_platforms

NO_SPACE = frozenset({errno.ENOSPC, errno.EDQUOT})

_HELPED_BY_ANOTHER_DISK = NO_SPACE | {errno.EROFS, errno.EFBIG, errno.EIO, errno.ESTALE}
_WINDOWS_LOCKED = (32, 33, 1224)  # A sharing violation, a lock violation, a mapped section.


class WriteError(OSError):
    """A write failed, with what the save pipeline learned of it.

    Attributes:
        code: The errno.
        original: What the library that was writing raised, if it raised anything.
        needed: The size of the file.
        details: Sentences for the finding.
        place: A path on the disk that failed, if the saved path is a symlink that leads off it.
        rescued: Where a complete copy of the failed save is.
    """

    def __init__(self, code: int, original: BaseException | None = None) -> None:
        super().__init__(code, os.strerror(code))
        self.code = code
        self.original = original
        self.needed: int | None = None
        self.details: list[str] = []
        self.place: str | None = None
        self.rescued: str | None = None

    @classmethod
    def of(cls, error: OSError) -> "WriteError":
        if isinstance(error, WriteError):
            return error
        failure = cls(errno.EBUSY if getattr(error, "winerror", None) in _WINDOWS_LOCKED else error.errno or errno.EIO)
        failure.strerror = error.strerror or str(error)
        return failure

    def describe(self, path: str, rank: int | None = None) -> Finding | None:
        """Explain why saving `path` failed, or return None if it is no fault of the machine.

        Call this once the temporary file is gone, so that the free space is what the next attempt would find.
        """
        if (cause := causes.for_errno(self.code)) is None:
            return None
        code, reason, needed = self.code, os.strerror(self.code), self.needed
        summary, mount, available, amounts = f"Saving {path} failed: {reason}.", None, None, []
        if needed is not None and code in NO_SPACE | {errno.EFBIG}:
            amounts.append(f"needs {_exactly(needed)}")
        if code in NO_SPACE | {errno.EROFS}:
            with suppress(OSError):
                space = space_at(self.place or path)
                mount = space.mount
                if code == errno.ENOSPC and space.free_inodes == 0:
                    cause, needed = "inodes-exhausted", None
                    summary = f"{mount} ran out of inodes while saving {path}: {reason}."
                    amounts = [f"{format_size(space.free)} free, but no room for another file"]
                elif code == errno.ENOSPC:  # The free space says nothing of a quota.
                    summary, available = f"{mount} ran out of space while saving {path}: {reason}.", space.free
                    amounts.append(f"{_exactly(available)} free")
        elif code == errno.EFBIG and (available := rlimit("FSIZE").soft) is not None:
            amounts.append(f"{_exactly(available)} allowed by ulimit -f")
        details = [*([", ".join(amounts)] if amounts else []), *self.details]
        if self.rescued is not None:
            details.append(f"The work is not lost: a complete copy is at {self.rescued}")
        situation = causes.Situation(current_platforms(), self.place or path, mount, needed, available)
        if code in _HELPED_BY_ANOTHER_DISK:
            situation = with_disk_facts(situation)
        finding = causes.finding(
            cause,
            summary,
            situation=situation,
            details=details,
            evidence=[Evidence("save", f"OSError: {OSError(code, reason, path)}", rank=rank)],
        )
        if self.rescued is None:
            return finding
        if not (os.path.isdir(self.rescued) and os.path.exists(path)):
            command = "mv -Force {copy} {home}" if situation.on("windows") else "mv {copy} {home}"
        elif situation.on("windows"):  # `mv` would put it inside the old folder.
            command = "robocopy {copy} {home} /E /MOVE"
        else:
            command = "cp -R {copy}/. {home} && rm -r {copy}"
        move_back = Fix(
            "Then move the rescued copy back:", situation.shell(command, copy=self.rescued, home=os.path.abspath(path))
        )
        first = 2 if situation.job.in_notebook else 1  # In a notebook, saving from memory comes before making room.
        return replace(finding, fixes=(*finding.fixes[:first], move_back, *finding.fixes[first:]))


class JobError(Exception):
    """Carries an exception of the job's own, such as a pickling error, past the handlers for failed writes."""

    def __init__(self, original: BaseException) -> None:
        self.original = original


def save_error(error: OSError, path: str, *, needed: int | None = None, rank: int | None = None) -> SaveError:
    """Return `error` as the library raises it: with the path that was asked for, and the finding."""
    cause = WriteError.of(error)
    cause.needed = cause.needed or needed
    failure = SaveError(cause.code, cause.strerror, path)
    finding = cause.describe(path, rank)
    failure.findings = () if finding is None else (finding,)
    return failure


def _exactly(size: int) -> str:
    return format_size(size) if size < 1000 else f"{format_size(size)} ({size:,} bytes)"
