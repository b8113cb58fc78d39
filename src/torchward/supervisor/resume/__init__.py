"""`--resume` and `drill` outside the job. The snapshots themselves are taken by `torchward.resume`, inside it."""
