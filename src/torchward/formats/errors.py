"""How reading a file can end early. Each message completes a sentence that starts with the file's name."""


class Fault(Exception):
    """The file is damaged."""

    cause: str


class Truncated(Fault):
    """It ends before its contents do."""

    cause = "checkpoint-truncated"


class Corrupt(Fault):
    """Its bytes contradict a checksum, its format or each other."""

    cause = "checkpoint-corrupt"


class Incomplete(Fault):
    """What is there is well formed, but a record, shard or file is not there."""

    cause = "checkpoint-incomplete"


class CannotJudge(Exception):
    """It is past a limit, or uses a feature that torchward does not read. It may well be healthy."""
