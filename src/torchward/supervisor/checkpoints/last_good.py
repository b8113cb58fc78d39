"""What a failed job leaves to resume from."""

import itertools
import os
from contextlib import suppress

from torchward import formats
from torchward.host.disks.room import series_of
from torchward.storage.full_disk.rescue import has_copy
from torchward.storage.locations import is_url
from torchward.supervisor.context import RunContext
from torchward.supervisor.observations import Observations

LARGEST_VERIFIED = 4 << 30
"""Without `--checkpoint-dir`, a failed job's exit is not held up by verifying a larger checkpoint."""

_LARGEST_VERIFIED_IN_A_HURRY = 64 << 20
_TOGETHER_SECONDS = 5.0  # Saves with less than this between them are parts of one checkpoint.


def last_good(context: RunContext, seen: Observations, *, hurry: bool = False) -> str | None:
    """Return a sentence that names the checkpoint to resume from, if there is one.

    That is the newest in `--checkpoint-dir`, else the job's last save of a model, else one beside its failed save.
    With `hurry`, as when a scheduler is about to kill `run`, only the job's last saves count, and little is read.
    """
    if mismatched_pair(seen):
        return None
    choices = [
        f"{fault.path}, once it is moved back"
        for fault in seen.failed_saves[-1:]
        if fault.path and not fault.outlived and _is_rescued_checkpoint(fault.path, seen)
    ]
    if in_place := _newest_in_place(context, seen, hurry):
        return f"Then resume from {', or else from '.join([*choices, in_place])}"
    return f"Then resume from {choices[0]}." if choices else None


def _newest_in_place(context: RunContext, seen: Observations, hurry: bool) -> str | None:
    if not hurry and (folder := context.options.checkpoint_dir) is not None and (good := context.search(folder).good):
        return _verified(good.path)
    failed = [fault.path for fault in seen.failed_saves[-1:] if fault.path] + seen.interrupted[-1:]
    sizes = {save.path: save.size for save in reversed(seen.finished[-4:])}
    largest = _LARGEST_VERIFIED_IN_A_HURRY if hurry else LARGEST_VERIFIED
    for path in sizes if hurry else (*sizes, *failed):
        if path in sizes and (is_url(path) or (sizes[path] > largest and os.path.exists(path))):
            return f"the last checkpoint that was saved completely: {path}"
        if (
            os.path.exists(path)
            and (result := formats.verify(path)).verdict == "ok"
            and result.holds_model is not False
        ):
            return _verified(path)
    for path in itertools.filterfalse(is_url, () if hurry else (*failed, *sizes)):
        good = context.search(os.path.dirname(path)).good
        return None if good is None else _verified(good.path)
    return None


def _is_rescued_checkpoint(path: str, seen: Observations) -> bool:
    """Whether `path` has a rescue copy, and is a whole checkpoint: one that is named like all the job's saves."""
    return not is_url(path) and has_copy(path) and {series_of(save.path) for save in seen.finished} == {series_of(path)}


def mismatched_pair(seen: Observations) -> str | None:
    """Return a warning if the job stopped between two files of one checkpoint, such as a model and its optimizer."""
    if not seen.finished:
        return None
    last = seen.finished[-1]
    own = [save for save in seen.finished if save.peer is last.peer]
    followers = [
        after.path if after.started - before.ended < _TOGETHER_SECONDS else None
        for before, after in itertools.pairwise(own)
        if before.path == last.path
    ]
    failed = [fault.path for fault in seen.failed_saves if fault.peer is last.peer and fault.at >= last.ended]
    for stale in filter(None, (*failed, *seen.interrupted, *followers[-1:])):
        with suppress(OSError):
            if stale == last.path or os.path.dirname(stale) != os.path.dirname(last.path):
                continue
            if seen.save_counts[stale] >= seen.save_counts[last.path]:  # `last` was the second of the two.
                continue
            habit = len(followers) > 1 and set(followers) == {stale} and "best" not in os.path.basename(stale).lower()
            if os.path.getmtime(stale) < os.path.getmtime(last.path) and _are_parts(last.path, stale, habit):
                return (
                    f"{last.path} was saved again but {stale} was not, so the pair no longer matches: "
                    "they are from different steps."
                )
    return None


def _are_parts(one: str, other: str, saved_together: bool) -> bool:
    if max(map(os.path.getsize, (one, other))) > LARGEST_VERIFIED:
        return saved_together
    results = [formats.verify(path) for path in (one, other)]
    holds = {result.holds for result in results}
    if "model+optimizer" in holds or any(
        result.step is not None and str(result.step) in os.path.basename(result.path) for result in results
    ):
        return False
    return holds == {"model", "optimizer"} or (saved_together and "data" not in holds)


def _verified(path: str) -> str:
    return f"the last good checkpoint, which verifies: {path}"
