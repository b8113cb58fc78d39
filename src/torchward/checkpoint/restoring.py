"""Finding the newest good checkpoint, the same on every rank, and loading it."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torchward import formats
from torchward.checkpoint import names
from torchward.checkpoint.distributed import placing
from torchward.checkpoint.distributed.ranks import Ranks
from torchward.checkpoint.names import Saved
from torchward.checkpoint.state import capture as states
from torchward.checkpoint.state import values
from torchward.findings import DamagedCheckpoint, Finding, printable
from torchward.findings.units import count
from torchward.record import channel
from torchward.serialization.loading import load
from torchward.storage import folders, locations

log = logging.getLogger("torchward")


def restore_newest(folder: str, state: states.State, ranks: Ranks, *, holds_folder: bool) -> Saved | None:
    """Load into `state`, and set aside the damaged checkpoints that are newer. If all are damaged, move none."""
    damaged: list[tuple[Saved, DamagedCheckpoint]] = []
    for saved in ranks.first(lambda: names.newest_first(folder)):
        if ranks.first(partial(is_unfinished, saved, remove=holds_folder)):
            continue
        try:
            data = _read(saved, state, ranks)
        except DamagedCheckpoint as error:
            damaged.append((saved, error))
            continue
        ranks.each(partial(_apply, saved, state, data, ranks))
        if ranks.rank == 0:
            for bad, why in damaged:
                set_aside(bad, why.findings)
        return saved
    if not damaged:
        return None
    findings = [finding for _, error in damaged[:3] for finding in error.findings]
    for finding in findings:
        channel.send("finding", finding=finding.to_dict())
    raise DamagedCheckpoint(
        f"{printable(folder)} holds {count(len(damaged), 'checkpoint')} and no good one. Nothing was moved or deleted. "
        "To start over, move them away or use another folder.",
        findings,
    )


def is_unfinished(saved: Saved, *, remove: bool) -> bool:
    """Whether it is what a killed job left on object storage."""
    if not (saved.entry.is_folder and locations.is_url(saved.path) and folders.is_unfinished(saved.path)):
        return False
    if remove:
        with suppress(OSError):
            folders.remove(saved.path)
    return True


def verify(saved: Saved, ranks: Ranks) -> None:
    """Raise `DamagedCheckpoint` on every rank if it is. Of a folder, each rank reads its share of the shards."""
    if saved.entry.is_folder:
        ranks.each(lambda: _require_good(formats.verify(saved.path, share=(ranks.rank, ranks.size))))
    else:
        ranks.first(lambda: _require_good(formats.verify(saved.path)))


def set_aside(saved: Saved, findings: list[Finding]) -> bool:
    """Move a damaged checkpoint out of the way, and say so. False if it has to stay."""
    why = findings[0].summary if findings else f"{saved.path} is damaged."
    for finding in findings[:1]:
        channel.send("trouble", finding=replace(finding, severity="warning").to_dict())
    try:
        destination = folders.set_aside(saved.path)
    except OSError as error:
        log.warning("torchward: %s", printable(f"{why} It could not be set aside: {error.strerror}."))
        return False
    log.warning("torchward: %s", printable(f"{why} It is set aside as {destination}"))
    return True


def _require_good(result: formats.CheckResult) -> None:
    if result.is_bad:
        raise DamagedCheckpoint(f"{printable(result.path)} cannot be loaded.", result.findings)


def _read(saved: Saved, state: states.State, ranks: Ranks) -> Any:
    if not saved.entry.is_folder:
        return ranks.each(lambda: _read_file(saved.path, state))
    verify(saved, ranks)
    return ranks.each(lambda: _read_folder(saved.path, state, ranks.rank))


def _read_file(path: str, state: states.State) -> Any:
    data = load(path, map_location="cpu", weights_only=True, mmap=False)
    if not isinstance(data, dict):
        raise ValueError(f"{path} holds a {type(data).__name__}, not a dict with the keys of state.")
    if names.KEY in data:
        names.require_known_version(data[names.KEY], path)
    states.require_same_keys(state, data, path)
    if templates := states.templates(state):
        data = values.transform(data, lambda where, value: placing.placed(where, value, templates))
    return data


def _read_folder(path: str, state: states.State, rank: int) -> dict[str, Any]:
    from torchward.checkpoint.distributed.shard_loading import ShardedCheckpoint

    with ShardedCheckpoint(path) as checkpoint:
        record = checkpoint.record(rank)
        states.require_same_keys(state, record, path)
        return checkpoint.fill(record, rank, states.templates(state))


def _apply(saved: Saved, state: states.State, data: dict[str, Any], ranks: Ranks) -> None:
    try:
        states.apply(state, data, rank=ranks.rank, ranks=ranks.size)
    except Exception as error:
        if hasattr(error, "add_note"):
            error.add_note(f"torchward was restoring {printable(saved.path)}")
        raise
