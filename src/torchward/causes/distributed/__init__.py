"""Causes between ranks, and in the scheduler that runs them."""

from torchward.findings import Fix

READ_ALL_RANKS = Fix("Read the logs of all ranks and nodes together.", "torchward explain LOG_FOLDER")
