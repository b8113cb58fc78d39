"""`run --resume` inside the job: find the training loop, take snapshots, catch up and verify."""
