"""Stage 4: choose the root cause among the events of a job. No other package does that."""
