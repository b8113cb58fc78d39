"""The oldest torch that `Checkpoints` and `--resume` work on."""

from torchward.host.packages import release

OLDEST_TORCH = "2.4"


def too_old(feature: str, torch_version: str) -> str | None:
    """Return a clause that says why `feature` refuses this torch, or None if it is new enough."""
    if release(torch_version) >= release(OLDEST_TORCH):
        return None
    return f"{feature} needs torch {OLDEST_TORCH} or later, and this is torch {torch_version}"
