"""Telling `run` how the job advances: its steps, its loss, and where each rank is."""

HANG_TIMEOUT_VARIABLE = "_TORCHWARD_HANG_TIMEOUT"
