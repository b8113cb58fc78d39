"""Causes between ranks, and in the scheduler that runs them."""

from torchward.causes import Fix

READ_ALL_RANKS = Fix("Read the logs of all ranks and nodes together.", "torchward explain LOG_FOLDER")
