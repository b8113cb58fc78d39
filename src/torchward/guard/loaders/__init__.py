"""Protections for DataLoaders: they work in a small `/dev/shm`, fail instead of hanging, and name a bad sample."""
