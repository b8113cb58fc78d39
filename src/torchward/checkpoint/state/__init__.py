"""A job's state: from live objects to data that `torch.load(weights_only=True)` accepts, and back.

`job_state.JobState` is the entry point. Nothing in this package reads or writes files.
"""
