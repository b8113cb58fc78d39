"""Importable, so that spawned workers can unpickle them."""

import os

import torch


def concatenate(samples):
    return {"x": torch.cat([sample[0] for sample in samples]), "count": len(samples)}


def in_memory_files():
    return any("memfd:torchward" in os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))


class Failing(torch.utils.data.Dataset):
    def __init__(self, bad, action):
        self.bad, self.action = bad, action

    def __len__(self):
        return 40

    def __getitem__(self, index):
        return self.action() if index == self.bad else torch.zeros(2)
