"""Causes between ranks, and in the scheduler that runs them."""

from torchward.causes import Fix

READ_ALL_RANKS = Fix(
    "Give `torchward explain` the logs of all ranks and nodes together, or the folder that holds them."
)
