"""A run's record, and the channel on which a job's processes add to it."""

SCHEMA = 1
"""The version of a record's format. New kinds of entry, and new keys, do not change it."""
