"""Telling `run` how the job advances: its steps, its loss, and where each rank is."""
