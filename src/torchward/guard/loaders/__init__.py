"""DataLoaders that work in a small `/dev/shm`, fail rather than hang, and say what their workers died of."""
