"""Checkpoints of many ranks, in the format of `torch.distributed.checkpoint`."""
