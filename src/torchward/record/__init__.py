"""A run's record, and the channel on which a job's processes add to it."""
