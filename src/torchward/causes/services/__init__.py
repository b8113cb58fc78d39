"""Causes in the remote services that a job depends on: model hubs, object stores and experiment trackers."""
