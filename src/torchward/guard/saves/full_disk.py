"""A save that finds the disk full: spill to another, else take the old checkpoint's place, else wait for room."""

import errno
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from torchward.findings import Finding
from torchward.findings.units import format_time
from torchward.guard import settings
from torchward.guard.messages import is_news, notice, trouble
from torchward.guard.safety import contained, is_interruption, own_up
from torchward.guard.saves.faults import Fault, NotOurs, describe
from torchward.host.mounts import in_memory, space_at
from torchward.record import channel
from torchward.storage import spill
from torchward.storage.failure import NO_SPACE

_POLL_SECONDS = 0.5
_BLIND_RETRY_SECONDS = 15  # A quota can be raised without the free space changing.
_REMINDER_SECONDS = 600


@dataclass(frozen=True)
class Save:
    """The ways to make one save. Each raises `OSError` with the true errno, and leaves nothing behind if it fails.

    `write_elsewhere` puts the same files in an empty folder, and links to them then go in `home`, by `publish`.
    `overwrite` gives up the old checkpoint to make room, or returns False where that would not be enough.
    """

    path: str
    home: str
    write: Callable[[], object]
    write_elsewhere: Callable[[str], object]
    needed: Callable[[], int | None] = lambda: None
    overwrite: Callable[[], bool] = lambda: False
    publish: Callable[[Callable[[], None]], None] = lambda make_links: make_links()


def persist(save: Save) -> None:
    """Make `save` in the first way that works, or raise `Fault`."""
    if (fault := _attempt(save.write)) is None:
        return
    try:
        if os.path.islink(save.path) and not os.path.realpath(save.path).startswith(os.path.realpath(save.home)):
            fault.place = save.home
        if fault.code in (*NO_SPACE, errno.EFBIG):
            fault.needed = save.needed()
        if fault.code in NO_SPACE and _rescue(save, fault):
            return
    except (Fault, NotOurs):
        raise
    except Exception as error:  # The disk really is full, so a plain save would only destroy the old file.
        if is_interruption(error):
            raise
        own_up("saves on a full disk", error)
    raise fault


def _attempt(write: Callable[[], object]) -> Fault | None:
    try:
        write()
    except OSError as error:
        if is_interruption(error):
            raise
        return Fault.of(error)
    return None


def _rescue(save: Save, fault: Fault) -> bool:
    options = settings.current()
    if options.spill_dir is not None and _spill(save, fault, options.spill_dir):
        return True
    return _overwrite(save) or (options.wait_for_space > 0 and _wait(save, fault, options.wait_for_space))


def _overwrite(save: Save) -> bool:
    try:
        return save.overwrite()
    except OSError as error:
        if is_interruption(error):
            raise
        if error.errno not in NO_SPACE:
            raise Fault.of(error) from None
        return False


def warn_of_overwrite(path: str) -> None:
    if is_news("overwrite"):
        notice(
            f"There is no room for a second copy of {path}, so the old one makes way, as it would without torchward. "
            "A crash during such a save loses both. Free some space, or use --spill-dir."
        )


def _spill(save: Save, fault: Fault, spill_dir: str) -> bool:
    folder = None
    try:
        save.write_elsewhere(folder := spill.new_folder(spill_dir))
        spill.make_durable(folder)
    except BaseException as error:
        if folder is not None:
            shutil.rmtree(folder, ignore_errors=True)
        if not isinstance(error, OSError) or is_interruption(error):
            raise
        fault.details.append(f"It could not be saved in {spill_dir} either: {error.strerror}.")
        return False
    names = sorted(os.listdir(folder))
    copy = os.path.join(folder, names[0]) if len(names) == 1 else folder

    def make_links() -> None:
        for name in names:
            spill.link(os.path.join(folder, name), os.path.join(save.home, name))

    warning = _warning(save, fault, f"It was saved as {copy} instead, and linked. The job goes on.")
    if (refusal := _attempt(lambda: save.publish(make_links))) is not None:
        fault.details.append(f"A whole copy is at {copy}, but no link to it could be made: {refusal.strerror}.")
        return False
    if warning is not None and is_news(f"spill {time.monotonic() // _REMINDER_SECONDS}"):
        trouble(warning)
    if in_memory(spill_dir):
        notice(f"{spill_dir} is in memory: what is spilled there uses up RAM, and is lost when the machine stops.")
    return True


def _wait(save: Save, fault: Fault, patience: float) -> bool:
    started = tried = time.monotonic()
    free = _free(save.home)
    outcome = f"The job is held for up to {format_time(patience)}, and goes on as soon as there is room."
    if (warning := _warning(save, fault, outcome)) is not None:
        trouble(warning)
    warn_of_collective_timeout()
    while (left := started + patience - time.monotonic()) > 0:
        channel.send("save-stalled")
        time.sleep(min(_POLL_SECONDS, left))
        before, free = free, _free(save.home)
        if free > before or left <= _POLL_SECONDS or time.monotonic() - tried > _BLIND_RETRY_SECONDS:
            channel.send("save-resumed")
            again = _attempt(save.write)
            if again is not None and again.code not in NO_SPACE:
                raise again
            if again is None or _overwrite(save):
                notice(f"There is room again: {save.path} is saved, after {format_time(time.monotonic() - started)}.")
                return True
            tried = time.monotonic()
    fault.details.append(f"The job waited {format_time(patience)} for room.")
    return False


def _free(folder: str) -> int:
    with suppress(OSError):
        space = space_at(folder)
        return space.free + (space.free_inodes or 0)
    return 0


def _warning(save: Save, fault: Fault, outcome: str) -> Finding | None:
    """With only the first fix, which is to make room: the others are for the next job."""
    with contained("warnings of a full disk"):
        if (finding := describe(fault, save.path)) is not None:
            return replace(finding, severity="warning", details=(*finding.details, outcome), fixes=finding.fixes[:1])
    return None


def warn_of_collective_timeout() -> None:
    """The other ranks wait for this one in their next collective, and only so long."""
    distributed, patience = sys.modules.get("torch.distributed"), settings.current().wait_for_space
    if not patience or distributed is None:
        return
    with suppress(AttributeError, RuntimeError, ValueError):  # No process group, or a backend that does not tell.
        group = distributed.group.WORLD
        limit = min(group._get_backend(device).options._timeout for device in group._device_types).total_seconds()
        if group.size() > 1 and patience > limit:
            notice(
                f"A wait for space can last {format_time(patience)}, but the other ranks give up on a collective "
                f"after {format_time(limit)}. Pass a longer `timeout` to init_process_group."
            )
