"""The job's processes: starting them, signals, output and the process tree."""
