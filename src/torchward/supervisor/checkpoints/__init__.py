"""What `run` does about the job's checkpoint files before, between and after its attempts."""
