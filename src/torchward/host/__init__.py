"""Facts about the machine: mounts, memory, cgroups, limits, GPUs and package versions."""
