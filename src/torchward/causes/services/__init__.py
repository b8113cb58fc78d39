"""Causes in the remote services that a job depends on: model hubs, object stores and experiment trackers."""

from torchward.causes.signs import WARNED

TRIES_ELSEWHERE = (WARNED, "trying next", "Couldn't connect to the Hub", "load from local cache")
"""For `unless`: the request failed, and the library goes on to a mirror or to its cache."""
