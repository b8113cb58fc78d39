"""File systems: mounts, free space, quotas, and who is writing or mapping a file."""
