"""`save`, `load` and `save_async`: objects to bytes and back."""
