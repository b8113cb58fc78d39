"""What a failed job leaves to resume from."""

import os

from torchward import formats


def last_good(checkpoint_dir: str | None, last_saved: str | None, failed: str | None) -> str | None:
    """The newest checkpoint that verifies: in `checkpoint_dir`, else the job's own last, else beside the failed one."""
    if checkpoint_dir is not None and (good := formats.search(checkpoint_dir).good):
        return good.path
    for path in (last_saved, failed):
        if path is not None and os.path.exists(path) and formats.verify(path).verdict == "ok":
            return path
    if failed is not None and (good := formats.search(os.path.dirname(failed)).good):
        return good.path
    return None
