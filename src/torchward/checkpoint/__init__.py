"""Saving and loading with torch: `save`, `load`, `save_async` and `Checkpoints`."""
