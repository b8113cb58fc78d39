"""Preflight checks: host facts in, findings out."""

from collections.abc import Collection, Sequence

from torchward.findings import Finding


def quick_checks(
    checkpoint_dir: str | None, spill_dir: str | None, command: Sequence[str], without: Collection[str] = ()
) -> list[Finding]:
    return []
