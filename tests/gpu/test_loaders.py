"""DataLoaders that pin their batches, which takes a thread of its own."""

import sys

from tests.support.processes import torchward

JOB = """
import os, signal, torch

class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 41 and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return index

seen = []
for batch in torch.utils.data.DataLoader(Numbers(), 4, num_workers=2, pin_memory=True):
    assert batch.is_pinned()
    seen += batch.cuda().tolist()
assert seen == list(range(64))
"""


def test_a_killed_worker_is_replaced_after_cuda_has_started():
    result = torchward("run", "--", sys.executable, "-c", JOB)
    assert result.returncode == 0, result.stderr
    assert "was replaced" in result.stderr
