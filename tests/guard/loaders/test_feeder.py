import contextlib
import gc
import os
import resource
import tempfile
import threading
import time
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from tests.guard.jobs import dies_in_child, forked, kill_self, protect


def loader_classes():
    yield DataLoader
    try:
        from torchdata.stateful_dataloader import StatefulDataLoader
    except ImportError:
        return
    yield StatefulDataLoader


@pytest.mark.parametrize("loader", list(loader_classes()))
@forked
def test_a_batch_that_cannot_be_pickled_raises_in_its_turn(loader):
    protect()
    batches = iter(loader(range(4), num_workers=2, collate_fn=lambda batch: threading.Lock() if 2 in batch else batch))
    assert [next(batches), next(batches)] == [[0], [1]]
    with pytest.raises(TypeError, match="while sending a batch from a DataLoader worker"):
        next(batches)


@forked
def test_a_worker_that_runs_out_of_descriptors_raises():
    def lower_the_limit(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 30,) * 2)

    protect()
    many = lambda batch: [torch.zeros(1) for _ in range(200)]  # noqa: E731
    with pytest.raises((OSError, RuntimeError), match="Too many open files"):
        list(DataLoader(range(4), num_workers=1, collate_fn=many, worker_init_fn=lower_the_limit))


@forked
def test_a_bad_tmpdir_raises(tmp_path):
    protect()
    tempfile.tempdir = str(tmp_path / "missing")
    with pytest.raises(FileNotFoundError):
        list(DataLoader(torch.zeros(4, 2), num_workers=1))


@forked
def test_an_index_that_cannot_be_pickled_raises():
    protect()
    with pytest.raises(TypeError, match="while sending indices"):
        list(DataLoader(range(4), sampler=[threading.Lock()], num_workers=1))


@forked
def test_a_finished_loaders_queues_are_still_freed():
    protect()
    batches = iter(DataLoader(range(4), num_workers=1))
    queues = [weakref.ref(queue) for queue in (batches._worker_result_queue, *batches._index_queues)]
    list(batches)
    del batches
    gc.collect()
    assert [queue() for queue in queues] == [None, None]


@forked
def test_a_worker_with_a_full_pipe_ends_when_its_parent_is_killed(tmp_path):
    def job():
        protect()
        torch.utils.data._utils.worker.MP_STATUS_CHECK_INTERVAL = 0.1
        batches = iter(torch.utils.data.DataLoader([bytes(1 << 20)] * 9, num_workers=1))
        next(batches)
        (tmp_path / "pid").write_text(str(batches._workers[0].pid))
        kill_self()

    dies_in_child(job)
    with contextlib.suppress(psutil.NoSuchProcess):
        worker, deadline = psutil.Process(int((tmp_path / "pid").read_text())), time.monotonic() + 60
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.05)
