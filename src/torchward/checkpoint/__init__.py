"""`Checkpoints`: saving a training job's state and resuming from it."""
