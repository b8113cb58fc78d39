"""Facts of a machine: mounts, memory and cgroups, limits, GPUs, package versions."""
