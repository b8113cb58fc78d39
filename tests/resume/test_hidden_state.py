"""State that three replayed steps do not exercise. Each script uses it only later, and must still end the same."""

import importlib.util

import pytest

from torchward.record import events

LOOP = """
for epoch in range(6):
    for x, y in DataLoader(data, 4, shuffle=True):
        loss = step(model, optimizer, x, y)
"""

# Each is the set-up, what runs at the end of each epoch, and what is compared.
CASES = {
    "a plateau scheduler": (
        "plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)",
        "plateau.step(1.0 + epoch)",
        "plateau.state_dict()",
    ),
    "the working folder and numpy's error mode": (
        "os.makedirs('a/a/a/a/a/a', exist_ok=True); top = os.getcwd()",
        "os.chdir('a'); seen.append((os.path.relpath('.', top), np.seterr(over=('ignore', 'warn')[epoch % 2])))\n"
        "if epoch == 5: os.chdir(top)",
        "",
    ),
    "a value that starts as None": ("best = None", "best = best or (loss, copy.deepcopy(model))", "best"),
    "a counter that is back at its first value": ("bad = 0", "bad = (bad + 1) % 2; seen.append(bad)", "bad"),
    "a state_dict that shares the model's memory": ("kept = {}", "kept = kept or model.state_dict()", "kept"),
    "variables that swap": ("one, other = [1], [2]", "one, other = other, one; one.append(loss)", "one, other"),
    "an alias of a list's item": (
        "rows = [[n] for n in range(300)]; row = rows[0]",
        "row.append(loss); row = rows[epoch // 2]",
        "rows",
    ),
    "a closure": (
        "def counter():\n    count = 0\n    def bump():\n        nonlocal count\n        count += 1\n"
        "        return count\n    return bump\nbump = counter()",
        "seen.append(bump())",
        "",
    ),
    "a function that is made in the loop": (
        "scale = None\ndef times(factor):\n    return lambda value: value * factor",
        "scale = scale or times(loss); seen.append(scale(2))",
        "",
    ),
    "a default argument and a function attribute": (
        "def note(value, values=[]):\n    values.append(value)\n    note.calls = len(values)\n    return sum(values)",
        "seen.append(note(loss))",
        "note.calls",
    ),
    "slots, a dataclass and an enum": (
        "import dataclasses, enum\nPhase = enum.Enum('Phase', 'A B C')\n@dataclasses.dataclass(slots=True)\n"
        "class Stopper:\n    count: int = 0\n    phase: Phase = Phase.A\nstopper = Stopper()",
        "stopper.count += 1; stopper.phase = Phase(epoch % 3 + 1); seen.append(Stopper(epoch))",
        "stopper",
    ),
    "standard library values": (
        "import array, datetime, fractions, pathlib, functools, queue, io\nday = datetime.date(2020, 1, 1)\n"
        "part, path, raw = fractions.Fraction(1), pathlib.Path('a'), array.array('d')\n"
        "counts, groups = collections.Counter(), collections.defaultdict(list)\n"
        "best, text, numbers = queue.PriorityQueue(), io.StringIO(), itertools.count(5)",
        "day += datetime.timedelta(1); part /= 3; path /= 'b'; raw.append(loss); counts[epoch % 2] += 1\n"
        "groups[(epoch % 2, 'x')].append(np.float32(loss)); best.put(loss); text.write(str(next(numbers)))",
        "day, part, path, raw, counts, groups, best.queue, text.getvalue()",
    ),
    "a third-party metric": (
        "import torchmetrics\nmetric = torchmetrics.CatMetric()",
        "metric.update(loss)",
        "metric.compute()",
    ),
    "a DataFrame and a Series": (
        "import pandas\ntable, joined = pandas.DataFrame(columns=['epoch', 'loss', 'name']), pandas.DataFrame()\n"
        "totals = pandas.DataFrame(0.0, index=['a', 'b'], columns=['sum', 'count']); last = pandas.Series()",
        "table.loc[len(table)] = [epoch, loss, 'a']; joined = pandas.concat([joined, table.tail(1)])\n"
        "totals.loc['a', 'sum'] += loss; last = totals['sum'] * 2",
        "table.to_csv(), joined.to_json(orient='split'), totals.to_csv(), last.to_dict()",
    ),
    "images": (
        "from PIL import Image\ncanvas, frames = Image.new('RGB', (8, 8)), []",
        "canvas.putpixel((epoch, 0), (9, 9, 9)); frames.append(canvas.convert('P'))",
        "canvas.tobytes(), [each.convert('RGB').tobytes() for each in frames]",
    ),
    "generators that only evaluation uses": (
        "own, other, legacy = torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)",
        "seen.append((torch.rand(1, generator=own), other.random(), legacy.random(), np.random.rand()))",
        "",
    ),
    "a validation loader with persistent workers": (
        "class Noisy(Dataset):\n    def __len__(self):\n        return 4\n    def __getitem__(self, index):\n"
        "        return torch.rand(1)\nvalidation = DataLoader(Noisy(), 2, num_workers=1, persistent_workers=True)",
        "seen.extend(validation)",
        "",
    ),
    "a data set that is shuffled and edited in place": (
        "examples = [(n, [n, n + 1]) for n in range(1000)]; labels = np.zeros((50, 100)); column = labels[:, 3]",
        "random.shuffle(examples); column += loss; X.data[epoch] += 1; seen.append(examples[0])",
        "examples, labels, X",
    ),
    "a long replay buffer": (
        "Item = collections.namedtuple('Item', 'state tensor reward owner')\nstate = np.zeros(2)\n"
        "buffer = collections.deque(maxlen=1000)",
        "buffer.extend(Item(np.random.rand(2), torch.rand(2), np.float32(n), None) for n in range(300))\n"
        "buffer.append(Item(state, model[0].bias.detach(), 1j, model)); state += 1",
        "list(buffer), type(buffer[0]).__name__",
    ),
    "layers that are unfrozen and added": (
        "model[0].requires_grad_(False)",
        "if epoch == 0:\n    model[0].requires_grad_(True); model.append(nn.Linear(1, 1)); model[2].eval()\n"
        "    optimizer.add_param_group({'params': model[-1].parameters()})",
        "optimizer",
    ),
    "a hook that is registered in the loop": (
        "",
        "if epoch == 0:\n    handle = model.register_forward_hook(lambda module, inputs, output: output * 2)\n"
        "if epoch == 4:\n    handle.remove()",
        "",
    ),
    "hooks that are registered before and after the stop": (
        "",
        "if epoch in (0, 4):\n    model.register_forward_hook(lambda module, inputs, output: output * 2)",
        "",
    ),
    "a parameter's gradient hooks": (
        "early = model[0].bias.register_hook(lambda gradient: seen.append(0))",
        "if epoch == 0:\n    early.remove()\n"
        "    mask = model[0].weight.register_hook(lambda gradient: gradient * (epoch != 4))\n"
        "    model[0].weight.register_post_accumulate_grad_hook(lambda weight: seen.append(1))",
        "",
    ),
    "a method that is replaced": (
        "class Judge:\n    def score(self):\n        return 1",
        "seen.append(Judge().score())\nif epoch == 0:\n    Judge.score = lambda self: 2",
        "",
    ),
    "a logging handler's own attributes": (
        "import logging\nclass Rows(logging.StreamHandler):\n    rows = ()\n    def emit(self, record):\n"
        "        self.rows += (record.msg,)\nlog, rows = logging.getLogger('job'), Rows(); log.addHandler(rows)",
        "log.warning(loss)",
        "rows.rows",
    ),
    "finished futures": (
        "from concurrent.futures import ThreadPoolExecutor\npool, futures = ThreadPoolExecutor(), []",
        "futures.append(pool.submit(float, loss)); futures[-1].result()",
        "[each.result() for each in futures]",
    ),
    "the order of a set that has shrunk": (
        "pool = set(range(3000))",
        "seen.append(list(pool))\nfor each in random.sample(sorted(pool), len(pool) * 9 // 10):\n    pool.remove(each)",
        "",
    ),
    "a new optimizer and scheduler": (
        "schedule = None",
        "if epoch == 0:\n    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)\n"
        "    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 0.9**done)\nschedule.step()",
        "optimizer",
    ),
    "a generator that only evaluation advances": (
        "def prompts():\n    for name in 'abcdefgh':\n        for number in range(2):\n"
        "            yield name, number\nstream = prompts()",
        "seen.append(next(stream))",
        "",
    ),
    "a generator over nested data": (
        "groups = [[1], [2, 3], [4, 5, 6]]\nstream = (item for group in groups for item in group)",
        "seen.append(next(stream))",
        "groups",
    ),
    "a dict with ids as its keys": (
        "shadow, late = {id(each): each.detach().clone() for each in model.parameters()}, {}",
        "for each in model.parameters():\n    shadow[id(each)] = shadow[id(each)] + each.data\n"
        "    late[id(each)] = late.get(id(each), 0) + 1",
        "list(shadow.values()), list(late.values())",
    ),
    "shared memory and a seed sequence": (
        "import multiprocessing\ncount, seeds = multiprocessing.Value('i'), np.random.SeedSequence(1)\n"
        "parent, flag = np.random.default_rng(2), __import__('threading').Event()",
        "count.value += 1; seen.append(np.random.default_rng(seeds.spawn(1)[0]).random())\n"
        "seen.append((parent.spawn(1)[0].random(), flag.is_set())); flag.set()",
        "count.value",
    ),
    "a temporary that cannot be saved": (
        "import hashlib",
        "digest = hashlib.sha256(repr(loss).encode()); seen.append(digest.hexdigest())",
        "",
    ),
    "a deleted key and a deleted variable": (
        "todo = dict.fromkeys('abcdefg'); warm = 1",
        "todo.pop(next(iter(todo))); globals().pop('warm', None)",
        "todo, 'warm' in globals()",
    ),
    "a cached function": (
        "import functools\n@functools.cache\ndef table(size):\n    return torch.rand(size)",
        "seen.append(table(3) * epoch)",
        "",
    ),
    "torch's switches and thread-local values": (
        "import contextvars, threading\nlocal, variable = threading.local(), contextvars.ContextVar('v', default=0)",
        "if epoch == 0:\n    torch.set_float32_matmul_precision('high'); torch.use_deterministic_algorithms(True)\n"
        "local.total = getattr(local, 'total', 0) + 1; variable.set(variable.get() + 1)",
        "local.total, variable.get(), torch.get_float32_matmul_precision(), torch.get_deterministic_debug_mode()",
    ),
    "an environment variable": (
        "",
        "seen.append(os.environ.get('PHASE', ''))\nif epoch == 0:\n    os.environ['PHASE'] = 'late'",
        "",
    ),
    "a buffer that is resized in place": (
        "ranges = torch.zeros(1)",
        "ranges.resize_(5); ranges.copy_(X[epoch : epoch + 5, 0]) if epoch == 0 else ranges.add_(1)",
        "ranges",
    ),
    "a memory map that changes": (
        "for n in range(6):\n    np.full(4, n).tofile(f'{n}.bin')\nshard = np.memmap('0.bin', int, 'r')",
        "seen.append(int(shard[0])); shard = np.memmap(f'{epoch}.bin', int, 'r'); part = shard[1:]",
        "",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_state_that_the_replay_does_not_exercise_is_restored(script, case):
    set_up, each_epoch, result = CASES[case]
    for package in {"pandas", "torchmetrics", "PIL"}.intersection(set_up.split()):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"needs {package}")
    body = "".join(f"    {line}\n" for line in each_epoch.splitlines())
    script(f"seen = []\n{set_up}\n{LOOP}{body}report(model, seen, {result})").assert_resumes_exactly(13, 12)


def test_the_open_with_blocks_around_the_loop_are_restored(script):
    source = """
        import contextlib
        seen = []
        class Drift:
            def __enter__(self):
                self.before = model[0].weight.detach().clone()
            def __exit__(self, *error):
                seen.append(model[0].weight.detach() - self.before)
        @contextlib.contextmanager
        def drift():
            before = model[0].bias.detach().clone()
            yield
            seen.append(model[0].bias.detach() - before)
        def train():
            with drift(), torch.random.fork_rng():
                for x, y in DataLoader(data, 3, shuffle=True):
                    step(model, optimizer, x, y)
        with drift():
            for epoch in range(4):
                with Drift():
                    train()
                seen.append(torch.rand(1))
        report(model, seen, [name for name in globals() if "_with_" in name])
    """
    script(source).assert_resumes_exactly(10, 9)


def test_a_backward_pass_that_needs_a_graph_from_before_the_snapshot_is_reported(script):
    source = """
        scale, terms, total = nn.Parameter(torch.ones(1)), [], 0
        for number in range(20):
            step(model, optimizer, X, Y)
            terms.append(scale * number)
            total += terms[-1]
        torch.cat(terms).sum().backward()
    """
    job = script(source)
    assert not job.run(stop_at=10).all(events.Notice)
    assert "computed before the snapshot" in job.run().one(events.Notice).text


LIBRARY = """
import random
history, level, _calls, _random = [], 0, 0, random.Random(0)

class Noise:
    source = random.Random(1)

def draw():
    return _random.random() + Noise.source.random()

def count():
    global _calls
    _calls += 1
"""


def installed(script, source):
    job = script(f"sys.path.append('../site-packages')\nimport kit\nseen = []\n{source}")
    (job.root / "site-packages").mkdir()
    (job.root / "site-packages" / "kit.py").write_text(LIBRARY)
    return job


def test_a_librarys_generators_and_the_globals_that_the_script_names_are_restored(script):
    each_epoch = "    seen.append(kit.draw()); kit.history.append(loss); kit.level += 1\n"
    job = installed(script, f"{LOOP}{each_epoch}report(model, seen, kit.history, kit.level)")
    assert not job.assert_resumes_exactly(13, 12).all(events.Notice)


def test_stores_that_a_snapshot_leaves_out_are_named_once(script):
    set_up = "import tempfile\nrows, spare, errors = tempfile.TemporaryFile(), tempfile.TemporaryFile(), []\n"
    each_step = "        kit.count(); rows.write(b'row'); errors.append(ValueError())\n"
    notices = installed(script, f"{set_up}{LOOP}{each_step}").run(stop_at=13).all(events.Notice)
    named = [each.text.removeprefix("Snapshots leave out ").partition(". After")[0] for each in notices]
    assert sorted(named) == [
        "each ValueError in errors",
        "kit._calls (a library's variable)",
        "rows (a _io.BufferedRandom)",
    ]


def test_a_managers_values_that_the_loop_changes_are_named(script):
    set_up = (
        "import multiprocessing\nmanager = multiprocessing.Manager()\nrows, spare = manager.list(), manager.dict()\n"
    )
    each_step = "        rows.append(loss)\nmanager.shutdown()"
    assert "leave out rows" in script(f"{set_up}{LOOP}{each_step}").run().one(events.Notice).text


def test_a_figure_that_the_loop_draws_on_is_named(script):
    pytest.importorskip("matplotlib")
    job = script(f"import matplotlib.pyplot as plt\nplt.figure(){LOOP}    plt.scatter(epoch, loss)")
    assert "a matplotlib figure" in job.run(stop_at=13, env={"MPLBACKEND": "agg"}).one(events.Notice).text
