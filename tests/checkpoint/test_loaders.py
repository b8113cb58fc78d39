"""Each way that people write the loop, with each kind of loader, stopped at every step of three epochs."""

import random

import numpy
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import torchward

SAMPLES = list(range(6))
STEPS = 8


class Stream(torch.utils.data.IterableDataset):
    position = 0

    def __iter__(self):
        while self.position < len(SAMPLES):
            self.position += 1
            yield self.position
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Augmented(torch.utils.data.Dataset):
    """The recipe in docs/resume.md for randomness inside workers."""

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        return index + torch.rand(())

    def state_dict(self):
        return {"rng": torch.get_rng_state()} if torch.utils.data.get_worker_info() else {}

    def load_state_dict(self, state):
        if state:
            torch.set_rng_state(state["rng"])


class Noisy(torch.utils.data.Dataset):
    offset = 0

    def __len__(self):
        return 10

    def __getitem__(self, index):
        return self.offset + index + torch.rand(()) + random.random() + numpy.random.rand()


def move_far(worker):
    torch.utils.data.get_worker_info().dataset.offset = 1000


class Stateless(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


def distributed(sampler):
    return lambda **options: StatefulDataLoader(SAMPLES, 2, sampler=sampler(SAMPLES, 1, 0), **options)


LOADERS = {
    "shuffled": lambda **options: StatefulDataLoader(SAMPLES, 2, shuffle=True, **options),
    "own generator": lambda **options: StatefulDataLoader(
        SAMPLES, 2, shuffle=True, generator=torch.Generator().manual_seed(3), **options
    ),
    "distributed": distributed(torch.utils.data.DistributedSampler),
    "stateful distributed": distributed(StatefulDistributedSampler),
    "stream": lambda **options: StatefulDataLoader(Stream(), 2, **options),
    "stateless stream": lambda **options: StatefulDataLoader(Stateless(), 2, **options),
    "augmented": lambda **options: StatefulDataLoader(Augmented(), 2, shuffle=True, **options),
}


def begin_epoch(state):
    if hasattr(state["loader"].sampler, "set_epoch"):
        state["loader"].sampler.set_epoch(state["epoch"])
    return iter(state["loader"])


def from_a_generator(state):
    def batches():
        while True:
            yield from begin_epoch(state)
            state["epoch"] += 1

    return batches().__next__


def from_an_iterator_made_first(state):
    iterator = begin_epoch(state)

    def next_batch():
        nonlocal iterator
        try:
            return next(iterator)
        except StopIteration:
            state["epoch"] += 1
            iterator = begin_epoch(state)
            return next(iterator)

    return next_batch


def from_an_iterator_renewed_at_the_end_of_a_step(state):
    iterator = begin_epoch(state)

    def next_batch():
        nonlocal iterator
        batch = next(iterator)
        if len(state["seen"]) % 3 == 2:
            next(iterator, None)
            state["epoch"] += 1
            iterator = begin_epoch(state)
        return batch

    return next_batch


def an_epoch_a_step(state):
    def next_batch():
        state["epoch"] += 1
        return torch.cat(list(begin_epoch(state)))

    return next_batch


def seen(folder, total, loader, loop):
    torch.manual_seed(0)
    state = {"loader": loader(), "epoch": 0, "seen": []}
    next_batch = loop(state)
    for _ in torchward.Checkpoints(folder, keep=1).steps(state, total):
        state["seen"].append((next_batch().tolist(), torch.rand(()).item()))
    return state["seen"]


def assert_exact(folder, loader, loop, stops):
    for stop in stops:
        seen(folder / "stopped", stop, loader, loop)
    assert seen(folder / "stopped", STEPS, loader, loop) == seen(folder / "unstopped", STEPS, loader, loop)


LOOPS = [from_a_generator, from_an_iterator_made_first, from_an_iterator_renewed_at_the_end_of_a_step, an_epoch_a_step]


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("kind", LOADERS)
def test_batches_and_random_numbers_go_on_exactly(tmp_path, kind, loop):
    assert_exact(tmp_path, LOADERS[kind], loop, range(1, STEPS))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("kind", "loop", "persistent"),
    [
        ("shuffled", from_a_generator, False),
        ("own generator", from_an_iterator_made_first, True),
        ("stateful distributed", from_an_iterator_renewed_at_the_end_of_a_step, False),
        ("stream", an_epoch_a_step, True),
        ("augmented", from_an_iterator_made_first, False),
    ],
)
def test_batches_and_random_numbers_go_on_exactly_with_workers(tmp_path, kind, loop, persistent):
    options = {"num_workers": 1 if kind == "stream" else 2, "persistent_workers": persistent}
    assert_exact(tmp_path, lambda: LOADERS[kind](**options), loop, (2, 3))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("persistent", [False, True])
def test_random_numbers_in_workers_go_on_exactly(tmp_path, persistent):
    def loader():
        options = {"num_workers": 2, "persistent_workers": persistent, "worker_init_fn": move_far}
        return StatefulDataLoader(Noisy(), 2, shuffle=True, **options)

    assert_exact(tmp_path, loader, from_a_generator, (1, 3, 5, 7))
    assert min(min(batch) for batch, _ in seen(tmp_path / "stopped", STEPS, loader, from_a_generator)) >= 1000


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize("interval", [1, 2])
def test_a_stream_without_state_is_resumed_twice_in_an_epoch_with_workers(tmp_path, interval):
    options = {"num_workers": 2, "snapshot_every_n_steps": interval}
    assert_exact(tmp_path, lambda: LOADERS["stateless stream"](**options), from_a_generator, (2, 3, 5))


def test_saving_does_not_start_a_loader(tmp_path):
    state = {"loader": LOADERS["shuffled"]()}
    before = torch.get_rng_state()
    torchward.Checkpoints(tmp_path).save(0, state)
    assert torch.equal(torch.get_rng_state(), before)


def test_with_another_number_of_workers_the_epoch_starts_afresh_and_says_so(tmp_path, caplog):
    seen(tmp_path, 1, LOADERS["shuffled"], from_a_generator)
    batches = seen(tmp_path, 4, lambda: LOADERS["shuffled"](num_workers=1), from_a_generator)
    assert sorted(sample for batch, _ in batches[1:] for sample in batch) == SAMPLES
    assert "starts its epoch afresh: it had 0 workers, and now has 1" in caplog.text
