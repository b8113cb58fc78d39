"""Causes that leave nothing in a log: only `torchward run` sees them, and says so."""
