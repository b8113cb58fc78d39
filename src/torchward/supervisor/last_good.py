"""What a failed job leaves to resume from."""

import os

from torchward import formats
from torchward.storage.locations import is_url
from torchward.supervisor.context import RunContext
from torchward.supervisor.observations import Observations

_LARGEST_UNASKED = 4 << 30  # Past this, a failed job's exit is not held up by verifying without `--checkpoint-dir`.


def last_good(context: RunContext, seen: Observations) -> str | None:
    """A sentence naming the checkpoint: the newest in `--checkpoint-dir`, the job's last, or one beside its failure."""
    if (folder := context.options.checkpoint_dir) is not None and (good := context.search(folder).good):
        return _verified(good.path)
    failed = seen.failed_saves[-1].path if seen.failed_saves else None
    if seen.last_saved is not None and (is_url(seen.last_saved) or seen.last_saved_bytes > _LARGEST_UNASKED):
        return f"Then resume from the last checkpoint that was saved whole: {seen.last_saved}"
    for path in (seen.last_saved, failed):
        if path is not None and os.path.exists(path) and formats.verify(path).verdict == "ok":
            return _verified(path)
    if failed is not None and not is_url(failed) and (good := context.search(os.path.dirname(failed)).good):
        return _verified(good.path)
    return None


def _verified(path: str) -> str:
    return f"Then resume from the last good checkpoint, which verifies: {path}"
