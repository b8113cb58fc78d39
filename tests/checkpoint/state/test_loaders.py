"""Each way that people write the loop, with each kind of loader, stopped at every step of three epochs."""

import random

import numpy
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import torchward
from tests.checkpoint.training import seed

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


class Custom(data.Sampler):
    """A sampler without a state, whose `__iter__` is `order`."""

    def __init__(self, order):
        self.order, self.indices, self.count = order, list(range(15)), 0
        self.random = random.Random(random.random())
        self.numpy = numpy.random.default_rng(random.randrange(9999))

    def __iter__(self):
        return self.order(self)


def shuffled_in_place(sampler):
    random.shuffle(sampler.indices)
    return iter(sampler.indices)


def seeded_by_its_own_count(sampler):
    yield from random.Random(sampler.count).sample(sampler.indices, 15)
    sampler.count += 1


def drawn_one_at_a_time(sampler):
    for _ in sampler.indices:
        yield (torch.randint(40, ()).item() + random.randrange(40) + numpy.random.randint(40)) % 40


def from_its_own_generators(sampler):
    for index in sampler.numpy.permutation(15):
        yield index + sampler.random.randrange(9)


def in_uneven_batches(sampler):
    return iter([part.tolist() for part in torch.randperm(random.randrange(12, 15)).split(5)])


class ShuffledStream(data.IterableDataset):
    def __iter__(self):
        buffer = list(range(4))
        for sample in range(4, 19):
            buffer.append(sample)
            yield buffer.pop(random.randrange(5))


def sampled(make_sampler):
    return lambda **options: StatefulDataLoader(range(40), 5, sampler=make_sampler(), **options)


def with_shared_generator(**options):
    generator = torch.Generator().manual_seed(random.randrange(9999))
    sampler = data.RandomSampler(range(4), num_samples=15, generator=generator)
    return StatefulDataLoader(range(4), 5, sampler=sampler, generator=generator, **options)


RANDOM_ORDERS = {
    "random": sampled(lambda: data.RandomSampler(range(15))),
    "with replacement": sampled(lambda: data.RandomSampler(range(40), True, 15)),
    "weighted": sampled(lambda: data.WeightedRandomSampler(range(1, 41), 15)),
    "subset": sampled(lambda: data.SubsetRandomSampler(range(10, 24))),
    "shared generator": with_shared_generator,
    "batch sampler": lambda **options: StatefulDataLoader(
        range(15), batch_sampler=data.BatchSampler(data.RandomSampler(range(15)), 5, False), **options
    ),
    "uneven batches": lambda **options: StatefulDataLoader(
        range(15), batch_sampler=Custom(in_uneven_batches), **options
    ),
    "unbatched": lambda **options: StatefulDataLoader(
        torch.arange(3)[:, None], None, sampler=data.RandomSampler(range(3)), **options
    ),
} | {
    order.__name__: sampled(lambda order=order: Custom(order))
    for order in (shuffled_in_place, seeded_by_its_own_count, drawn_one_at_a_time, from_its_own_generators)
}
LOADERS |= RANDOM_ORDERS | {"shuffled stream": lambda **options: StatefulDataLoader(ShuffledStream(), 5, **options)}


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
    seed(total if folder.exists() else 0)  # A resume must not depend on starting from the same seed.
    state = {"loader": loader(), "epoch": 0, "seen": []}
    next_batch = loop(state)
    for _ in torchward.Checkpoints(folder, background=False).steps(state, total):
        state["seen"].append((next_batch().tolist(), torch.rand(()).item(), random.random()))
    return state["seen"]


def assert_exact(folder, loader, loop, stops):
    for stop in stops:
        seen(folder / "stopped", stop, loader, loop)
    assert seen(folder / "stopped", STEPS, loader, loop) == seen(folder / "unstopped", STEPS, loader, loop)


LOOPS = [from_a_generator, from_an_iterator_made_first, from_an_iterator_renewed_at_the_end_of_a_step, an_epoch_a_step]


@pytest.mark.parametrize(
    ("kind", "loop"),
    [
        (kind, loop)
        for number, kind in enumerate(LOADERS)
        for loop in ([LOOPS[number % 2], LOOPS[2 + number // 2 % 2]] if kind in RANDOM_ORDERS else LOOPS)
    ],
)
def test_batches_and_random_numbers_go_on_exactly(tmp_path, kind, loop, caplog):
    assert_exact(tmp_path, LOADERS[kind], loop, range(1, STEPS))
    assert "does not resume exactly" not in caplog.text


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
    assert min(min(batch) for batch, *_ in seen(tmp_path / "stopped", STEPS, loader, from_a_generator)) >= 1000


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
    assert sorted(sample for batch, *_ in batches[1:] for sample in batch) == SAMPLES
    assert "starts its epoch afresh: it had 0 workers, and now has 1" in caplog.text


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("number", "kind"), list(enumerate(RANDOM_ORDERS)))
def test_a_random_order_goes_on_exactly_with_workers(tmp_path, number, kind, caplog):
    options = {"num_workers": 1, "persistent_workers": number % 3 == 0, "snapshot_every_n_steps": 1 + number % 5 // 4}
    assert_exact(tmp_path, lambda: RANDOM_ORDERS[kind](**options), LOOPS[number % 4], (1, 3, 4))
    assert "does not resume exactly" not in caplog.text


@pytest.mark.parametrize("kind", ["random", "weighted", "drawn_one_at_a_time", "shuffled stream", "shuffled"])
@pytest.mark.parametrize("loop", [from_a_generator, from_an_iterator_made_first])
def test_recording_the_order_does_not_change_it(tmp_path, kind, loop):
    seed(0)
    next_batch = loop({"loader": LOADERS[kind](), "epoch": 0})
    plain = [(next_batch().tolist(), torch.rand(()).item(), random.random()) for _ in range(STEPS)]
    assert seen(tmp_path / "run", STEPS, LOADERS[kind], loop) == plain


def test_a_long_epoch_of_random_draws_is_exact_and_its_record_stays_small(tmp_path):
    def loader():
        sampler = Custom(drawn_one_at_a_time)
        sampler.indices = range(1000)
        return StatefulDataLoader(range(40), sampler=sampler)

    for total in (100, 200):
        seen(tmp_path / "stopped", total, loader, from_a_generator)
    sizes = [path.stat().st_size for path in sorted((tmp_path / "stopped").iterdir())]
    assert sizes[1] < 1.1 * sizes[0]
    resumed, unstopped = (seen(tmp_path / name, 205, loader, from_a_generator) for name in ("stopped", "unstopped"))
    assert resumed == unstopped


@pytest.mark.parametrize("in_state", [False, True])
def test_a_sampler_with_a_hidden_generator_is_exact_or_says_that_it_is_not(tmp_path, caplog, in_state):
    def run(folder, total, first_seed):
        hidden = random.Random(first_seed)
        loader = sampled(lambda: Custom(lambda sampler: iter(hidden.sample(range(40), 15))))()
        state = {"loader": loader, "epoch": 0, "seen": []} | ({"generator": hidden} if in_state else {})
        next_batch = from_a_generator(state)
        for _ in torchward.Checkpoints(folder).steps(state, total):
            state["seen"] += next_batch().tolist()
        return state["seen"]

    run(tmp_path / "stopped", 4, 0)
    assert (run(tmp_path / "stopped", 8, 1) == run(tmp_path / "unstopped", 8, 0)) == in_state
    assert ("state['loader'] does not resume exactly" in caplog.text) != in_state


class Counting(Noisy):
    count = 0

    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)

    def __getitem__(self, index):
        self.count += 1
        return super().__getitem__(index) + self.count + torch.rand((), generator=self.generator)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        (self.count,) = state.values()


@pytest.mark.parametrize(
    "loader",
    [
        lambda: StatefulDataLoader(SAMPLES, 2, num_workers=1, collate_fn=lambda batch: torch.rand(2)),
        lambda: StatefulDataLoader(Counting(), 2, num_workers=1),
    ],
    ids=["a list", "a dataset with a state"],
)
def test_random_numbers_in_workers_that_started_before_the_loop_go_on_exactly(tmp_path, loader):
    assert_exact(tmp_path, loader, from_an_iterator_made_first, (2, 4))


class LongStream(data.IterableDataset):
    def __init__(self, source):
        self.source, self.generator = source, torch.Generator().manual_seed(0)

    def __iter__(self):
        buffer = list(range(500))
        for sample in range(500, 9999):
            buffer.append(sample)
            index = torch.randint(500, (), generator=self.generator if self.source == "own generator" else None)
            yield sample + index if self.source == "noise" else buffer.pop(index)


@pytest.mark.parametrize("source", ["noise", "own generator", "global generator"])
def test_a_long_random_stream_is_exact_or_says_that_it_is_not(tmp_path, caplog, source):
    def run(name, total):
        return seen(tmp_path / name, total, lambda: StatefulDataLoader(LongStream(source), 4), from_a_generator)

    run("stopped", 100)
    is_exact = run("stopped", 105) == run("unstopped", 105)
    assert is_exact == (source != "global generator")
    assert ("does not resume exactly" in caplog.text) != is_exact
