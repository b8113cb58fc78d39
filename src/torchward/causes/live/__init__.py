"""Causes that leave nothing in a job's own output: only `run` or `doctor` can detect them."""
