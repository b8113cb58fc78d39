"""Why reading a file can stop early. Each message completes a sentence that starts with the file's name."""


class FormatFault(Exception):
    """The file is damaged. `cause` is the id of the cause that explains how."""

    cause: str


class Truncated(FormatFault):
    """The file ends before its contents do."""

    cause = "checkpoint-truncated"


class Corrupt(FormatFault):
    """The file's bytes contradict a checksum, its format or each other."""

    cause = "checkpoint-corrupt"


class Incomplete(FormatFault):
    """What is there is well formed, but a record, shard or file is not there."""

    cause = "checkpoint-incomplete"


class CannotJudge(Exception):
    """The file is past a limit, or uses a feature that torchward does not read. It may be healthy."""
