"""An ordinary job, with no torchward in it: `job.py save FOLDER BYTES KEEP`, or `job.py load WORKERS BATCH_BYTES`."""

import os
import sys
import threading
import time
from pathlib import Path


def save(folder, size, keep):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for step in range(int(keep) + 2):
        Path(f"{folder}/step-{step}.pt").write_bytes(bytes(int(size)))
        Path(f"{folder}/step-{step - int(keep)}.pt").unlink(missing_ok=True)


class Batches:
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return 30

    def __getitem__(self, index):
        import torch

        return torch.zeros(self.size, dtype=torch.uint8)


def die_with_the_feeder(error, batch):
    """A worker's feeder thread would only print its error, and leave the job hanging."""
    print(repr(error), file=sys.stderr, flush=True)
    os._exit(1)


def load(workers, size):
    import multiprocessing.queues

    import torch  # Saving does without it, which makes those tests several times faster.

    multiprocessing.queues.Queue._on_queue_feeder_error = staticmethod(die_with_the_feeder)
    threading.excepthook = lambda raised: die_with_the_feeder(raised.exc_value, None)
    loader = torch.utils.data.DataLoader(Batches(int(size)), num_workers=int(workers), multiprocessing_context="fork")
    batches = iter(loader)
    for step, _ in enumerate(batches):
        while step == 0 and batches._data_queue.qsize() < batches._tasks_outstanding:
            time.sleep(0.05)  # Training is slower than loading, so the workers' queues fill.


if __name__ == "__main__":
    {"save": save, "load": load}[sys.argv[1]](*sys.argv[2:])
