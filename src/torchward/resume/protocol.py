"""What `run --resume` asks of the job. The job answers with the events in `record.events`."""

import json
import os
from dataclasses import dataclass, fields

SETTINGS_VARIABLE = "_TORCHWARD_RESUME"
REFUSED_EXIT_CODE = 125


@dataclass(frozen=True)
class ResumeSettings:
    """The options of `--resume`, as the job's processes get them.

    Attributes:
        folder: Where the snapshots are: an absolute path or an fsspec URL.
        save_every: Seconds between snapshots. `None` chooses the interval at which they cost 1%.
        accept_changes: Continue although the source, the number of ranks or the replayed steps differ.
        drill_steps: Set by `torchward drill`. The job holds back all its writes. Without a snapshot, it takes one
            after so many steps, records the steps that prove it, and exits. With one, it exits after the verdict.
        attempt: A random name that is new for each start of the command, and the same in all its processes.
    """

    folder: str
    save_every: float | None = None
    accept_changes: bool = False
    drill_steps: int | None = None
    attempt: str = ""

    def to_environment(self) -> dict[str, str]:
        return {SETTINGS_VARIABLE: json.dumps(vars(self))}

    @classmethod
    def from_environment(cls) -> "ResumeSettings | None":
        """Return None without `--resume`. Unknown keys are ignored, since `run` may be another release."""
        if not (text := os.environ.get(SETTINGS_VARIABLE)):
            return None
        keys = json.loads(text)
        return cls(**{field.name: keys[field.name] for field in fields(cls) if field.name in keys})
