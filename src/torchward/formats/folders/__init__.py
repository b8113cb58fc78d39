"""Checkpoints that are folders: their layouts, indexes and shards."""
