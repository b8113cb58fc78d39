"""The parts of a command that say where a job runs. They differ between its nodes, and between allocations."""

import re
from collections.abc import Sequence

_PLACEMENT = re.compile(
    r"((?:--(?:(?:node|machine)[-_]rank|(?:master|local)[-_](?:addr|address|port)|rdzv[-_](?:id|endpoint)"
    r"|main[-_]process[-_](?:ip|port)|dist[-_]url)(?:=|[ \0]+)"
    r"|\b(?:NODE_RANK|MASTER_ADDR|MASTER_PORT|CUDA_VISIBLE_DEVICES)=))[^\s\0]+"
)
_RANK_OPTION = re.compile(r"(--rank[= \0])\d+")  # Beside --dist-url it is the node's. Elsewhere it may be LoRA's.


def without_placement(command: Sequence[str]) -> list[str]:
    """Replace the values of those options and variables with `...`."""
    text = _PLACEMENT.sub(r"\1...", "\0".join(command))
    return (_RANK_OPTION.sub(r"\1...", text) if re.search("--dist[-_]url", text) else text).split("\0")
