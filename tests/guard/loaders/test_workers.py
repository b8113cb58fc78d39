"""Real DataLoader workers are killed, and the training loop goes on with the same samples."""

import ctypes
import faulthandler
import gc
import multiprocessing
import os
import sys
import threading
import time
import weakref

import psutil
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

from tests.guard.jobs import forked, kill_self, printed, protect
from tests.support.processes import run, torchward


class Numbers(Dataset):
    """Calls `action(index)` before it gives a sample."""

    def __init__(self, action=lambda index: None, length=48):
        self.action, self.length, self.offset = action, length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.action(index)
        return index + self.offset, torch.rand(())


class Stream(IterableDataset):
    def __init__(self, action, value=lambda index: index):
        self.action, self.value = action, value

    def __iter__(self):
        worker = get_worker_info()
        for index in range(worker.id, 20 if worker.id == 2 else 60, worker.num_workers):
            self.action(index)
            yield self.value(index), torch.rand(())


def crash():
    faulthandler.disable()  # pytest's writes past the capture.
    ctypes.string_at(0)


def once(folder, at, action=kill_self):
    def act(index):
        if index in at and not (marker := folder / f"died at {index}").exists():
            marker.touch()
            action()

    return act


def samples(dataset, epochs=1, **options):
    torch.manual_seed(0)
    loader = DataLoader(dataset, **{"batch_size": 4, "num_workers": 3, **options})
    return [
        index for _ in range(epochs) for batch in loader for index in torch.as_tensor(batch[0]).reshape(-1).tolist()
    ]


def warnings_in(capfd):
    return [line for line in capfd.readouterr().err.splitlines() if "torchward: " in line]


pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.mark.parametrize(
    ("action", "options"),
    [
        (kill_self, {"shuffle": True}),
        (crash, {"persistent_workers": True}),
        (lambda: os._exit(0), {"batch_size": None}),
    ],
)
@forked
def test_a_dead_worker_is_replaced_and_the_samples_come_in_the_same_order(tmp_path, capfd, action, options):
    expected = samples(Numbers(), 2, **options)
    protect()
    assert samples(Numbers(once(tmp_path, {21}, action)), 2, **options) == expected
    (warning,) = warnings_in(capfd)
    assert "was replaced" in warning


@forked
def test_a_kill_during_a_step_or_between_epochs_does_not_reach_the_loop():
    protect()
    dataset = Numbers()
    loader, seen, noise = DataLoader(dataset, 4, num_workers=2, persistent_workers=True), [], []
    for _ in range(2):
        for indices, random_numbers in loader:
            seen += indices.tolist()
            noise += random_numbers.tolist()
            if len(seen) in (20, 48):
                dataset.offset = 1000  # Running workers would not see this, so new ones must not.
                (worker := multiprocessing.active_children()[0]).kill()
                worker.join()
    assert seen == 2 * list(range(48))
    assert len(set(noise)) == len(noise)


@forked
def test_a_batch_that_was_half_sent_does_not_hang_the_loop(tmp_path):
    protect()
    die_soon = once(tmp_path, {4}, lambda: threading.Timer(0.3, kill_self).start())
    seen = []
    for indices, _ in DataLoader(
        Numbers(die_soon, 16), 4, num_workers=1, collate_fn=lambda batch: ([s[0] for s in batch], bytes(1 << 20))
    ):
        seen += indices
        while len(seen) == 4 and multiprocessing.active_children():  # The worker is stuck on the full pipe.
            time.sleep(0.01)
    assert seen == list(range(16))


@pytest.mark.parametrize("action", [crash, kill_self])
@forked
def test_a_sample_that_kills_every_worker_is_named_and_never_loaded_here(capfd, action):
    protect()
    dataset = Subset(Numbers(lambda index: index == 22 and action()), range(48))
    with pytest.raises(RuntimeError, match="is killed by signal") as failure:
        samples(dataset)
    assert "the sample that failed is dataset[22]" in printed(failure.value)
    assert warnings_in(capfd) == []


@pytest.mark.slow
@pytest.mark.parametrize("dies", ["at the fork", "on any sample"])
@forked
def test_after_an_unsafe_fork_the_main_process_loads(capfd, dies):
    expected, main = samples(Numbers(), 2, shuffle=True), os.getpid()
    protect()
    if dies == "at the fork":
        os.register_at_fork(after_in_child=crash)
    assert samples(Numbers(lambda index: os.getpid() == main or crash()), 2, shuffle=True) == expected
    output = capfd.readouterr().err
    assert output.count("torchward: ") == output.count("fork-unsafe (warning") == 1
    assert "spawn" in output


@pytest.mark.slow
@pytest.mark.parametrize("persistent_workers", [False, True])
@forked
def test_workers_that_keep_being_killed_become_fewer(capfd, persistent_workers):
    def die_in_company(index):
        siblings = [each for each in psutil.Process().parent().children() if each.status() != psutil.STATUS_ZOMBIE]
        if index >= 20 and len(siblings) > 1:
            kill_self()

    protect()
    assert samples(Numbers(die_in_company), 2, persistent_workers=persistent_workers) == 2 * list(range(48))
    assert "goes on with 1 worker of 3" in warnings_in(capfd)[-1]


@forked
def test_a_stream_that_repeats_is_read_again(tmp_path, capfd):
    expected = samples(Stream(lambda index: None))
    protect()
    assert samples(Stream(once(tmp_path, {52}))) == expected
    assert len(warnings_in(capfd)) == 1


@forked
def test_a_loader_that_cannot_be_hashed_is_protected_and_freed_after_a_failure():
    class Comparable(DataLoader):
        __hash__ = None

    protect()
    gc.disable()
    batches = iter(Comparable(Numbers(lambda index: index == 5 and kill_self()), num_workers=1))
    with pytest.raises(RuntimeError) as raised:
        list(batches)
    assert "dataset[5]" in printed(raised.value)
    reference = weakref.ref(batches)
    del batches, raised
    assert reference() is None


@forked
def test_a_stream_that_does_not_repeat_fails(tmp_path):
    protect()
    with pytest.raises(RuntimeError, match="is killed by signal: Killed") as failure:
        samples(Stream(once(tmp_path, {52}), lambda index: os.getpid()))
    assert "could not be shown to give the same batches" in printed(failure.value)


@forked
def test_an_exception_of_the_dataset_is_raised_as_ever_and_workers_end_with_their_iterator():
    protect()
    gc.disable()
    batches = iter(DataLoader(Numbers(lambda index: 1 / index, 3), num_workers=1))
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert [int(index) for index, _ in batches] == [1, 2]
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(5):
        next(iter(DataLoader(Numbers(), num_workers=2)))
        assert multiprocessing.active_children() == []
    deadline = time.monotonic() + 30
    while len(os.listdir("/proc/self/fd")) > descriptors:
        assert time.monotonic() < deadline
        time.sleep(0.01)


@forked
def test_without_the_protection_the_job_dies():
    protect(without={"workers"})
    with pytest.raises(RuntimeError, match="is killed by signal"):
        batches = iter(DataLoader(Numbers(), num_workers=1))
        multiprocessing.active_children()[0].kill()
        time.sleep(60)
    del batches


SCRIPT = """
import os, signal, sys, torch

class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        if index == 41 and sys.argv[1] == "dies" and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.rand(4) + index

if __name__ == "__main__":
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for epoch in range(2):
        for batch in torch.utils.data.DataLoader(Noisy(), 4, num_workers=2):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
    print(model.weight.tolist())
"""


@pytest.mark.slow
def test_under_resume_a_replaced_worker_also_repeats_its_augmentations(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    unbroken = run(sys.executable, "train.py", "lives", cwd=tmp_path)
    broken = torchward("run", "--resume", "state", "--", sys.executable, "train.py", "dies", cwd=tmp_path)
    assert (broken.returncode, broken.stdout) == (0, unbroken.stdout)
    assert broken.stderr.count("was replaced") == 1
