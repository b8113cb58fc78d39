"""The record of a run, and the channel on which the job's processes report to `run`."""

SCHEMA = 1
"""The version of the record's format. Adding a kind of entry or a key does not change it."""
