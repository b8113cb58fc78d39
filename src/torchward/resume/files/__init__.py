"""The job's own files under `run --resume`, which end up as an unbroken run would leave them.

While the job trains, a journal records what it writes. When it is resumed, an overlay holds back its writes and shows
it the files as they were at the snapshot. After the proof, what the earlier launch wrote past the snapshot is rolled
back, the writes of the replayed steps are made real, and the overlay is gone.

The engine calls `start`, `loop_started` and `capture`. For a resume it calls `reached_snapshot` in between, and then
`accept` or `refuse`.
"""

from torchward.resume.files.phases import (
    CannotContinueFile,
    accept,
    capture,
    flush,
    loop_started,
    node_name,
    reached_snapshot,
    refuse,
    start,
    unguarded,
)

__all__ = [
    "CannotContinueFile",
    "accept",
    "capture",
    "flush",
    "loop_started",
    "node_name",
    "reached_snapshot",
    "refuse",
    "start",
    "unguarded",
]
