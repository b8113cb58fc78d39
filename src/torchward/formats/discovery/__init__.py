"""Find the checkpoints under a folder, and the newest good one."""
