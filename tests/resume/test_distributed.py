"""Jobs of several ranks on gloo. Only the last rank gets the signal."""

import os
import signal

import pytest
import torch
import torch.distributed.checkpoint as dcp

from torchward.record import events

START = """
import torch.distributed as dist
from torch.distributed._composable.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DistributedSampler

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)
"""
DDP = "model = DDP(model)\n"
FSDP = """
for part in (model[0], model):
    fully_shard(part)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
"""
EPOCHS = """
loader = DataLoader(data, 2, sampler=DistributedSampler(data))
history = []
log = open(f"log-{rank}.txt", "w")
for epoch in range(6):
    loader.sampler.set_epoch(epoch)
    for x, y in loader:
        loss = torch.tensor(step(model, optimizer, x, y))
        print(epoch, loss.item(), file=log)
    dist.all_reduce(loss)
    with torch.no_grad():
        history.append((loss, model(X).sum()))
    if rank == 0:
        with open("epochs.txt", "a") as file:
            print(history[-1], file=file)
log.close()
report(rank, model, optimizer, history)
"""
ACCUMULATION = """
for index in range(36):
    with contextlib.nullcontext() if index % 4 == 3 else pause_sync():
        model(X + torch.randn(4)).square().mean().backward()
    if index % 4 == 3:
        optimizer.step()
        optimizer.zero_grad()
report(rank, model, optimizer)
"""
PAUSE_DDP = "import contextlib\npause_sync = model.no_sync\n"
PAUSE_FSDP = """
import contextlib
@contextlib.contextmanager
def pause_sync():
    model.set_requires_gradient_sync(False)
    yield
    model.set_requires_gradient_sync(True)
"""
WAIT = """
import threading
def wait_for_snapshot(epoch):
    for thread in threading.enumerate():
        if thread.name == "torchward-snapshot" and epoch == 2:
            thread.join()
"""
WIDE_DDP = """
model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
model = DDP(model, gradient_as_bucket_view=True)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
"""


@pytest.fixture
def job(script):
    def make(source, ranks=2):
        made = script(START + source)
        made.ranks, made.preload = ranks, ["torch.distributed.fsdp", "torch.distributed.checkpoint"]
        return made

    return make


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("source", "ranks"),
    [
        pytest.param(DDP + EPOCHS, 2, id="DDP"),
        pytest.param(WIDE_DDP + EPOCHS, 3, id="DDP on three ranks, where the buckets decide the rounding"),
        pytest.param("model = DDP(model, static_graph=True)" + EPOCHS, 2, id="DDP with a static graph"),
        pytest.param(DDP + PAUSE_DDP + ACCUMULATION, 2, id="DDP with accumulation"),
        pytest.param(FSDP + EPOCHS, 2, id="FSDP2"),
        pytest.param(FSDP + PAUSE_FSDP + ACCUMULATION, 2, id="FSDP2 with accumulation"),
    ],
)
def test_ranks_resume_exactly_with_their_files(job, source, ranks):
    made = job(source, ranks)
    made.assert_resumes_exactly(*((9, 5) if ranks > 2 or source == FSDP + EPOCHS else (9,)))
    assert contents(made.folder) == contents(made.root / "unbroken")


def test_a_killed_job_resumes_from_a_snapshot_on_the_clock(job):
    waiting = "    wait_for_snapshot(epoch)\n    dist.all_reduce"
    made = job(DDP + WAIT + EPOCHS.replace("    dist.all_reduce", waiting))
    made.assert_resumes_exactly(22, signal="SIGKILL")
    assert contents(made.folder) == contents(made.root / "unbroken")


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("wrap", [DDP, FSDP], ids=["DDP", "FSDP2"])
def test_the_weights_are_stored_once_and_plain_torch_reads_them(job, wrap):
    model = "model = nn.Sequential(nn.Linear(4, 50_001), nn.Linear(50_001, 1))\n"
    optimizer = "optimizer = torch.optim.Adam(model.parameters(), lr=0.0)\n"
    made = job("torch.manual_seed(0)\n" + model + wrap + optimizer + EPOCHS)
    saved = made.run(stop_at=2).all(events.SnapshotSaved)[-1]
    torch.manual_seed(0)
    expected = torch.nn.Linear(4, 50_001).weight
    state = {"model": {"0.weight": torch.zeros_like(expected)}}
    dcp.load(state, checkpoint_id=saved.path, no_dist=True)
    assert torch.equal(state["model"]["0.weight"], expected)
    assert saved.bytes < 4.5 * 300_000 * 4  # The weights, their gradients and two moments.


def test_another_number_of_ranks_is_refused(job):
    made = job(DDP + EPOCHS)
    made.run(stop_at=9)
    before = contents(made.folder)
    made.ranks = 1
    refusal = (launch := made.run(accept_changes=True)).one(events.ResumeRefused)
    assert (launch.code, refusal.reason, refusal.can_accept) == (125, "the number of ranks has changed", False)
    assert contents(made.folder) == before


def test_a_difference_on_one_rank_is_refused_on_all(job):
    drift = 'torch.tensor(step(model, optimizer, x, y + rank * float(os.environ.get("DRIFT", 0))))'
    made = job(DDP + EPOCHS.replace("torch.tensor(step(model, optimizer, x, y))", drift))
    made.run(stop_at=9)
    before = contents(made.folder)
    launch = made.run(env={"DRIFT": "5"})
    assert launch.code == 125, str(launch)
    assert not launch.all(events.Resumed)
    assert {each.reason for each in launch.all(events.ResumeRefused)} == {
        "the replayed steps do not match the first run"
    }
    assert contents(made.folder) == before
    assert made.run().result == made.unbroken().result


def test_ranks_with_unequal_steps_finish_and_say_that_they_cannot_be_saved(job):
    made = job(
        DDP
        + """
for epoch in range(12):
    for index in range(1 + 6 * rank):
        step(make_model(), optimizer, X, Y)
        dist.barrier() if index == 0 else None
report(rank)
"""
    )
    patch = {"distributed.SHORT_WAIT_SECONDS": 0.2, "distributed._MAX_MISSED_MEETINGS": 1}
    launch = made.run(patch=patch)
    assert launch.result == made.unbroken().result
    assert {each.reason for each in launch.all(events.SnapshotsUnavailable)} == {
        "the ranks do not take their steps together"
    }


def test_a_crash_of_one_rank_ends_the_job_at_once(job):
    made = job(DDP + EPOCHS.replace("print(epoch, loss.item(), file=log)", "assert not (rank and history)"))
    assert made.run().code == 1


SPAWNED = """
import torch.distributed as dist
def train(rank, split):
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    parallel = nn.parallel.DistributedDataParallel(model)
    for index in range(30):
        step(parallel, optimizer, X[split[rank]], Y[split[rank]])
        if index == 9 and rank == 1 and "STOP" in os.environ:
            os.kill(parent := os.getppid(), signal.SIGTERM)
            while os.getppid() == parent:
                time.sleep(0.01)
    report(rank, model)
os.open(os.environ.get("STOP", os.devnull), os.O_WRONLY)
torch.multiprocessing.start_processes(train, (torch.randperm(24).view(2, 12),), nprocs=2, start_method="fork")
"""


def test_the_ranks_of_mp_spawn_save_when_their_parent_is_stopped(script, tmp_path):
    made = script(SPAWNED)
    os.mkfifo(alive := tmp_path / "alive")
    with open(os.open(alive, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        made.run(str(tmp_path / "first"), env={"STOP": str(alive)})
        os.set_blocking(pipe.fileno(), True)
        pipe.read()  # Until the ranks, which outlive their parent, have ended.
    sent = map(events.decode, (tmp_path / "events").read_bytes().splitlines())
    assert [each for each in sent if isinstance(each, events.SnapshotSaved)][-1].signal == signal.SIGTERM
    launches = [made.run(str(tmp_path / "second")), made.unbroken(str(tmp_path / "third"))]
    assert [each.verdict for each in launches[0].all(events.Resumed)] == ["exact"] * 2, str(launches[0])
    for launch in launches:
        launch.ranks = 2
    assert launches[0].result == launches[1].result


FSDP1 = """
from torch.distributed.fsdp import FullyShardedDataParallel
FullyShardedDataParallel(nn.Linear(4, 4), device_id=torch.device("cpu"))
for index in range(5):
    step(model, optimizer, X, Y)
"""
GROUP_IN_LOOP = """
for fold in range(1):
    dist.init_process_group("gloo")
    for index in range(5):
        step(model, optimizer, X, Y)
    dist.barrier()
"""


@pytest.mark.parametrize(
    ("source", "reason"),
    [(START + FSDP1, "FSDP1"), ("import torch.distributed as dist" + GROUP_IN_LOOP, "inside the loop")],
    ids=["FSDP1", "a process group that the loop creates"],
)
def test_a_job_that_cannot_be_resumed_is_told_so_at_its_first_step(script, source, reason):
    made = script(source)
    made.ranks, made.preload = 2, ["torch.distributed.fsdp"]
    launch = made.run()
    assert launch.code == 0, str(launch)
    assert [reason in each.reason for each in launch.all(events.SnapshotsUnavailable)] == [True, True]
    assert not launch.all(events.SnapshotSaved)
