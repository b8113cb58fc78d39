"""Read one rank's dump of torch's flight recorder, as a pickle or as JSON. A pickle is never run."""

import io
import json
import os
import re
from collections.abc import Iterable
from typing import Any

from torchward.diagnosis.ranks.state import RankState, read_entries
from torchward.diagnosis.read.files import NotALogError, rank_in_path
from torchward.formats.errors import CannotJudge, FormatFault
from torchward.formats.pickle.objects import Node, as_dict
from torchward.formats.pickle.reader import read_pickle
from torchward.formats.source import Source

LARGEST_DUMP = 64 << 20

_DEEPEST = 6
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)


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
                built[id(value)] = [build(item, depth + 1) for item in getattr(value, "items", value)]
        return built[id(value)]

    return build(read_pickle(Source(io.BytesIO(data)), keep=True).root, 0)
