"""Verifying and reading one checkpoint, a file or a sharded folder, and setting it aside if it is damaged."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from torchward import formats
from torchward.checkpoint import layout
from torchward.checkpoint.distributed import resharding
from torchward.checkpoint.distributed.ranks import RankGroup
from torchward.checkpoint.layout import StoredStep
from torchward.checkpoint.notices import notify
from torchward.findings import DamagedCheckpoint, Finding, printable
from torchward.formats.errors import CannotJudge, FormatFault
from torchward.formats.pickle.objects import as_dict
from torchward.formats.source import Source
from torchward.formats.zip.archive import read_saved
from torchward.record import channel, events
from torchward.serialization.loading import load
from torchward.storage import folders, locations


def read(entry: locations.Entry, sharded: resharding.ShardedTensors | None, ranks: RankGroup) -> dict[str, Any]:
    """Return this rank's data from a checkpoint. If it is damaged, every rank raises `DamagedCheckpoint`."""
    if not entry.is_folder:
        return ranks.on_all(lambda: _read_file(entry.path, sharded or {}))
    verify(entry, ranks)
    return ranks.on_all(lambda: _read_folder(entry.path, sharded, ranks.rank))


def read_header(entry: locations.Entry) -> dict[str, Any] | None:
    """Return torchward's entry in a checkpoint without reading any tensor, or None if that is not possible."""
    with suppress(FileNotFoundError, FormatFault, CannotJudge, DamagedCheckpoint, ValueError):
        if not entry.is_folder:
            with locations.open_read(entry.path) as file:
                header = as_dict(as_dict(read_saved(Source(file))).get(layout.HEADER))
            return header | {"metrics": as_dict(header.get("metrics"))}
        with locations.open_read(locations.join(entry.path, layout.METADATA_FILE)) as file:
            if not layout.has_valid_checksum(file.read()):
                return None
        with _open_folder(entry.path) as checkpoint:
            return dict(checkpoint.read_record(0)[layout.HEADER])
    return None


def verify(entry: locations.Entry, ranks: RankGroup) -> None:
    """Raise `DamagedCheckpoint` on every rank if a checkpoint is damaged. The ranks share the work on a folder."""
    if entry.is_folder:
        ranks.on_all(lambda: _require_good(formats.verify(entry.path, share=(ranks.rank, ranks.size))))
    else:
        ranks.on_first(lambda: _require_good(formats.verify(entry.path)))


def is_unfinished(stored: StoredStep, *, remove: bool) -> bool:
    """Return whether a killed job left this folder half written in a bucket, and optionally remove it."""
    if not (stored.entry.is_folder and folders.is_in_bucket(stored.path) and folders.is_unfinished(stored.path)):
        return False
    if remove:
        with suppress(OSError):
            folders.remove(stored.path)
    return True


def set_aside(stored: StoredStep, findings: list[Finding]) -> None:
    """Rename a damaged checkpoint and tell the user."""
    reason = findings[0].summary if findings else f"{stored.path} is damaged."
    for finding in findings[:1]:
        channel.send(events.Trouble(replace(finding, severity="warning")))
    try:
        destination = folders.set_aside(stored.path)
    except OSError as error:
        notify(f"{reason} It could not be set aside: {error.strerror}.")
    else:
        notify(f"{reason} It is set aside as {destination}")


def _require_good(result: formats.CheckResult) -> None:
    if result.is_bad:
        raise DamagedCheckpoint(f"{printable(result.path)} cannot be loaded.", result.findings)


def _read_file(path: str, sharded: resharding.ShardedTensors) -> dict[str, Any]:
    data = load(path, map_location="cpu", weights_only=True, mmap=False)
    if not isinstance(data, dict):
        raise ValueError(f"{path} holds a {type(data).__name__}, not a dict with the keys of state.")
    if layout.HEADER in data:
        layout.require_known_header(data[layout.HEADER], path)
    result: dict[str, Any] = resharding.shard_all(data, sharded)
    return result


def _read_folder(path: str, sharded: resharding.ShardedTensors | None, rank: int) -> dict[str, Any]:
    with _open_folder(path) as checkpoint:
        data: dict[str, Any] = checkpoint.read_state(rank, sharded)
    return data


def _open_folder(path: str) -> Any:
    from torchward.checkpoint.distributed.shard_loading import ShardedCheckpoint  # It takes a second to import.

    return ShardedCheckpoint(path)
