"""Crashes whose message points away from their cause."""
