"""Inside the job: the import hook, and one file per protection."""


def protect() -> None:
    """Guard this process as `torchward run` would, from now on or from when it imports torch.

    The options are read from `TORCHWARD_CHECKPOINT_DIR`, `TORCHWARD_SPILL_DIR`, `TORCHWARD_WAIT_FOR_SPACE` and
    `TORCHWARD_WITHOUT`. Calling it again does nothing.
    """
    from torchward.guard.activation import activate

    activate()
