"""Choose the node whose record explains how a job on several nodes ended."""

from collections.abc import Sequence

from torchward.causes import Trait
from torchward.findings import root_cause
from torchward.record.reading.reader import RecordedRun, has_trait


def deciding_node(nodes: Sequence[RecordedRun]) -> RecordedRun:
    """Return the first node to fail on its own account. The others only lose their peer, or are stopped."""
    return min(nodes, key=lambda node: (_distance_from_cause(node), _order(node)))


def _order(node: RecordedRun) -> list[object]:
    return [node.command, node.node] if node.has_finished or node.state == "running" else [node.ended]


def _distance_from_cause(node: RecordedRun) -> int:
    if node.state == "running":
        return 0
    if root := root_cause(node.findings):
        return 4 if has_trait(root, Trait.LOST_PEER | Trait.RANK_TIMEOUT) else 3 if node.was_stopped else 1
    if node.state == "abandoned":
        return 2
    return 1 if node.report and node.report["exception"] else 6 if node.has_finished else 5
