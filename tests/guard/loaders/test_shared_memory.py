import multiprocessing
import re
import resource
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.guard.jobs import MB, fill, forked, mount, protect, tmpfs
from tests.guard.loaders.datasets import concatenate, in_memory_files

can_move_storages = pytest.mark.skipif(
    not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="this torch cannot move a storage"
)


def shm(state):
    if state == "absent":
        mount("-t", "tmpfs", "tmpfs", "/dev")
    elif state == "full" and re.search("/libi?omp", Path("/proc/self/maps").read_text()):
        tmpfs("/dev/shm", "nr_inodes=1")  # LLVM's OpenMP dies of SIGBUS where it gets a file there, but no page.
    else:
        tmpfs("/dev/shm", "size=1m,ro" if state == "read-only" else "size=1m")
        if state == "full":
            fill("/dev/shm")


def delivers_the_same_batches(method="fork", collate=None, workers=2):
    data = TensorDataset(torch.arange(4 * MB, dtype=torch.int32).view(16, -1))
    expected = list(DataLoader(data, 4, collate_fn=collate))
    batches = list(DataLoader(data, 4, collate_fn=collate, num_workers=workers, multiprocessing_context=method))
    torch.testing.assert_close(batches, expected)
    return True


@pytest.mark.parametrize("collate", [None, concatenate])
@pytest.mark.parametrize("state", ["small", "full", "read-only", "absent"])
@forked
def test_forked_workers_deliver_the_same_batches_and_say_so_once(state, collate, capfd):
    shm(state)
    protect()
    assert delivers_the_same_batches(collate=collate)
    assert capfd.readouterr().err.count("/dev/shm has too little room") == 1


@pytest.mark.parametrize(("method", "state"), [("spawn", "full"), ("forkserver", "full"), ("spawn", "small")])
@forked
def test_workers_in_new_interpreters_deliver_the_same_batches(method, state):
    shm(state)
    protect()
    assert delivers_the_same_batches(method, concatenate, workers=1)


@pytest.mark.parametrize("collate", [None, concatenate])
@forked
def test_the_file_system_strategy_works_too(collate):
    shm("small")
    protect()
    torch.multiprocessing.set_sharing_strategy("file_system")
    assert delivers_the_same_batches(collate=collate)


@pytest.mark.parametrize("size", ["256m", "16m"])
@forked
def test_no_other_memory_is_used_while_shm_is_enough(size, capfd):
    tmpfs("/dev/shm", f"size={size}")
    protect()
    batches = list(DataLoader(torch.zeros(4, MB // 4), num_workers=2))
    assert (len(batches), in_memory_files(), capfd.readouterr().err) == (4, False, "")
    assert list(Path("/dev/shm").glob("torch*")) == []


@can_move_storages
@forked
def test_a_tensor_moved_to_other_memory_is_really_shared_with_its_views():
    shm("small")
    protect()
    tensor = torch.zeros(MB)
    view = tensor[10:]
    tensor.share_memory_()
    (child := multiprocessing.get_context("fork").Process(target=tensor.add_, args=[1])).start()
    child.join()
    assert (view.is_shared(), view[0].item(), in_memory_files()) == (True, 1, True)


@forked
def test_semaphores_in_other_memory_exclude_one_another_across_processes():
    shm("full")
    protect()
    context = multiprocessing.get_context("fork")
    lock, results = context.Lock(), context.SimpleQueue()
    with lock:
        (child := context.Process(target=lambda: results.put((context.Lock().acquire(), lock.acquire(False))))).start()
        child.join()
    assert (results.get(), lock.acquire(False)) == ((True, False), True)


@forked
def test_more_batches_can_be_kept_than_the_soft_limit_on_open_files_allowed():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 512))
    protect()
    assert resource.getrlimit(resource.RLIMIT_NOFILE) == (512, 512)
    assert len(list(DataLoader(torch.zeros(200, 2), num_workers=1))) == 200


@forked
def test_without_shm_a_full_one_still_fails():
    shm("full")
    protect(without=["shm"])
    with pytest.raises(OSError, match="No space left on device"):
        delivers_the_same_batches()
