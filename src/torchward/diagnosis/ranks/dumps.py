"""Read what torch's flight recorder holds: the entries that a rank sends, or its dump. A pickle is never run."""

import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torchward.diagnosis.events import Frame
from torchward.diagnosis.parse.frames import user_frame
from torchward.diagnosis.ranks.state import Collective, RankState
from torchward.diagnosis.read.files import NotALogError, rank_in_path
from torchward.formats.errors import CannotJudge, FormatFault
from torchward.formats.pickle.objects import Node, as_dict
from torchward.formats.pickle.reader import read_pickle
from torchward.formats.source import Source

LARGEST_DUMP = 64 << 20

_SAME_SIZES_ON_ALL_RANKS = ("all_reduce", "broadcast", "reduce", "all_gather")
_DEEPEST = 6
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


def place_of(frames: Sequence[Frame]) -> str | None:
    """Return `FILE:LINE` of the innermost frame in the user's code, or else outside torch."""
    outside_torch = (frame for frame in reversed(frames) if not re.search(r"[/\\]torch[/\\]", frame.path))
    frame = user_frame(frames) or next(outside_torch, None)
    return frame and f"{os.path.basename(frame.path)}:{frame.line}"


def read_entries(entries: Iterable[Mapping[str, Any]]) -> list[Collective]:
    """Convert the entries of torch's flight recorder. Raises LookupError, TypeError or ValueError for other data."""
    groups: dict[tuple[str, str], list[tuple[int, Collective]]] = {}
    for index, entry in enumerate(entries):
        backend, _, name = str(entry["profiling_name"]).rpartition(":")
        if entry.get("is_p2p") or name.startswith(("send", "recv")):
            continue
        group = entry.get("process_group") or [entry.get("pg_id", 0)]
        frames = [Frame(str(f["filename"]), int(f["line"]), str(f["name"])) for f in entry.get("frames") or ()]
        collective = Collective(
            str(group[0]),
            backend,
            int(entry["collective_seq_id"] if "collective_seq_id" in entry else entry["seq_id"]),
            name.replace("all_reduce_barrier", "barrier").lstrip("_"),
            _sizes(entry["input_sizes"]) if name in _SAME_SIZES_ON_ALL_RANKS else "",
            # gloo's entries stay `scheduled`, and NCCL's are retired some time after they have completed.
            is_pending=not entry.get("retired") and entry.get("state") != "completed",
            place=place_of(frames[::-1]),
        )
        earlier = groups.setdefault((collective.group, backend), [])
        if earlier and collective.number < earlier[-1][1].number:  # The group was destroyed, and its name used again.
            earlier.clear()
        earlier.append((index, collective))
    return [collective for _, collective in sorted(itertools.chain.from_iterable(groups.values()))]


def _sizes(shapes: Sequence[Sequence[int]]) -> str:
    """Count elements, since ranks may give the same data in different shapes."""
    total = 0
    for shape in shapes:
        elements = 1
        for length in shape:
            elements = min(elements * int(length), 1 << 63)
        total += elements
    return f"{total:,} element{'s' * (total != 1)}"


def read_dump(start: bytes, rest: Iterable[bytes], name: str) -> RankState:
    """Raises NotALogError if it is cut short or not a dump, or if its name does not tell its rank."""
    file_name = os.path.basename(name)
    numbers = re.findall(r"(?<!\d)\d{1,6}(?!\d)", file_name)
    rank = int(numbers[-1]) if numbers and rank_in_path(file_name) is None else rank_in_path(name)
    if rank is None:
        raise NotALogError(f"{name} is a flight-recorder dump, but its name does not tell its rank")
    data = bytearray(start)
    for chunk in rest:
        data += chunk
        if len(data) > LARGEST_DUMP:
            raise NotALogError(f"{name} is a flight-recorder dump of over {LARGEST_DUMP >> 20} MiB, which is not read")
    try:
        dump = json.loads(data) if data.lstrip().startswith(b"{") else _unpickle(bytes(data))
        groups = {
            str(group): ranks
            for group, config in (dump.get("pg_config") or {}).items()
            if (ranks := [int(each) for each in json.loads(config["ranks"])])
        }
        collectives = read_entries(dump.get("entries") or ())
    except (CannotJudge, FormatFault, *_WRONG_SHAPE):
        raise NotALogError(f"{name} is a damaged flight-recorder dump") from None
    return RankState(rank, len(groups.get("0", ())) or None, name, groups=groups, collectives=collectives)


def _unpickle(data: bytes) -> Any:
    """Build plain containers. One that the pickle refers to many times, as it does to frames, is built once."""
    built: dict[int, Any] = {}

    def build(value: Any, depth: int) -> Any:
        if not isinstance(value, Node | tuple):
            return value
        if depth > _DEEPEST:
            return None
        if id(value) not in built:
            if isinstance(value, Node) and value.kind == "dict":
                built[id(value)] = {key: build(item, depth + 1) for key, item in as_dict(value).items()}
            else:
                items = value.items if isinstance(value, Node) else value
                built[id(value)] = [build(item, depth + 1) for item in items]
        return built[id(value)]

    return build(read_pickle(Source(io.BytesIO(data)), keep=True).root, 0)
