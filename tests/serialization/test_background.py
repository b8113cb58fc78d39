import errno
import gc
import os
import resource
import signal
import subprocess
import sys
import threading
from concurrent import futures

import numpy
import pytest
import torch

import torchward
from tests.serialization.objects import noise
from tests.support.processes import run
from torchward.serialization import background, pending, snapshot
from torchward.serialization.memory import advise
from torchward.serialization.snapshot import gpus_among
from torchward.storage.files.stream import allocate

# `hold(seconds)` keeps the writer busy, so that the saves after it are still under way when the script goes on.
PRELUDE = """
import atexit, multiprocessing, os, sys, threading, time, torch, torchward
from torchward.serialization import pending
def hold(seconds=0.5):
    pending.submit("held", lambda: time.sleep(seconds))
big = torch.arange(5 << 20)
"""


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(background, "_pool", background._BufferPool())
    yield
    pending.wait_for()
    pending.raise_uncollected()


@pytest.fixture
def disk(monkeypatch):
    """Background saves do not start to write until this event is set."""
    ready, store = threading.Event(), background.store
    monkeypatch.setattr(background, "store", lambda *args, **options: ready.wait() and store(*args, **options))
    yield ready
    ready.set()


@pytest.fixture
def buffers(monkeypatch):
    """The sizes that were allocated."""
    sizes, make = [], background.StagingBuffer
    monkeypatch.setattr(background, "StagingBuffer", lambda size: sizes.append(size) or make(size))
    return sizes


def script(text):
    with open("job.py", "w") as file:
        file.write(PRELUDE + text)
    return [sys.executable, "job.py"]


def is_big(path):
    return torch.equal(torchward.load(path), torch.arange(5 << 20))


@pytest.mark.skipif(not advise(allocate(1), snapshot._MADV_POPULATE_WRITE), reason="needs Linux 5.14")
def test_prepared_memory_becomes_resident_and_is_what_the_first_save_uses(buffers):
    model = torch.nn.Linear(2048, 2048)
    optim = torch.optim.Adam(model.parameters())
    model(torch.ones(2048)).sum().backward()
    optim.step()
    torchward.prepare_async({"model": model, "optim": optim, "again": [model.weight]})
    for thread in threading.enumerate():
        if thread.name == "torchward-buffer":
            thread.join()
    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    (memory := background._pool.idle[0].memory)[::4096].tobytes()
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - faults < len(memory) >> 21
    torchward.save_async({"model": model.state_dict(), "optim": optim.state_dict()}, "a.pt").result()
    assert [size // model.weight.nbytes for size in buffers] == [3]
    assert torch.equal(torchward.load("a.pt")["model"]["weight"], model.weight)


@pytest.mark.parametrize(("every", "prepared"), [(3, 1), (None, 0)])
def test_checkpoints_prepare_memory_only_for_a_save_that_comes_during_training(buffers, every, prepared):
    with torchward.Checkpoints("run") as checkpoints:
        seen = [len(buffers) for _ in checkpoints.steps({"weight": noise(1 << 20)}, 4, every)]
    assert (seen[:2], len(buffers)) == ([0, prepared], 1)


def test_no_memory_is_prepared_when_too_little_is_free(buffers, monkeypatch):
    monkeypatch.setattr(background, "free_memory", lambda: 1 << 20)
    torchward.prepare_async(noise(1 << 20))
    assert buffers == []


def test_everything_may_be_changed_once_it_returns(disk):
    state = {"tensor": torch.zeros(9), "list": [0], "array": numpy.zeros(3), "bytes": bytearray(2)}
    future = torchward.save_async(state, "a.pt")
    for value in state.values():
        value[0] = 1
    state.clear()
    assert not future.done() and not future.cancel() and not os.path.exists("a.pt")
    disk.set()
    assert future.result() is None
    assert [value[0] for value in torchward.load("a.pt", weights_only=False).values()] == [0] * 4


def test_relative_path_is_kept_when_the_folder_changes(disk, tmp_path):
    future = torchward.save_async(1, "a.pt")
    os.mkdir("other")
    os.chdir("other")
    disk.set()
    future.result()
    assert torch.load(tmp_path / "a.pt") == 1


def test_saves_land_in_order():
    landed = []
    for step in range(12):
        state = [step, noise((12 - step) << 18)]
        background.save_then(state, "a.pt", lambda: landed.append(torchward.load("a.pt")[0]))
    pending.wait_for()
    assert landed == list(range(12))


@pytest.mark.parametrize("name", ["a.pt", "link.pt"])
def test_save_and_load_wait_for_a_background_save_to_their_file(disk, name):
    os.symlink("a.pt", "link.pt")
    torchward.save_async("first", "a.pt")
    torchward.save("need not wait", "b.pt")
    threading.Timer(0.2, disk.set).start()
    assert torchward.load(name) == "first"
    disk.clear()
    future = torchward.save_async("second", "a.pt")
    threading.Timer(0.2, disk.set).start()
    torchward.save("third", name)
    future.result()
    assert torch.load("a.pt") == "third"


def test_buffer_is_used_again_as_the_checkpoint_grows_a_little(buffers):
    for step in range(5):
        torchward.save_async([noise(1 << 20), list(range(step * 100))], "a.pt").result()
    assert len(buffers) == 1


@pytest.mark.parametrize(("free", "most"), [(1 << 40, 2), (4 << 20, 1)])
def test_memory_is_bounded_when_the_disk_is_slow(disk, buffers, free, most, monkeypatch):
    monkeypatch.setattr(background, "free_memory", lambda: free)
    for index in range(most):
        torchward.save_async(noise(1 << 20), f"{index}.pt")
    threading.Timer(0.2, disk.set).start()
    for index in range(most, 8):
        torchward.save_async(noise(1 << 20), f"{index}.pt")
        assert disk.is_set()
    assert len(buffers) == most


@pytest.mark.parametrize(("free", "ranks"), [(1 << 20, "1"), (8 << 20, "8")])
def test_first_snapshot_is_not_taken_if_memory_is_short(buffers, free, ranks, monkeypatch, capsys):
    monkeypatch.setattr(background, "free_memory", lambda: free)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    background._explain_foreground_saves.cache_clear()
    torchward.save_async("small enough", "a.pt")
    for _ in range(2):
        assert torchward.save_async(noise(1 << 20), "a.pt").done()
    assert torch.equal(torch.load("a.pt"), noise(1 << 20))
    assert len(buffers) == 1 and buffers[0] < 10_000
    assert capsys.readouterr().err.count("saving in the foreground") == 1


def test_existing_buffer_is_used_however_little_memory_is_left(disk, monkeypatch):
    first = torchward.save_async(noise(1 << 20), "a.pt")
    monkeypatch.setattr(background, "free_memory", lambda: 0)
    assert background.snapshot_fits(1 << 20) and not background.snapshot_fits(2 << 20)
    assert not first.done()


@pytest.mark.parametrize(
    ("environ", "ranks"),
    [({}, 1), ({"LOCAL_WORLD_SIZE": "8", "SLURM_NTASKS_PER_NODE": "1"}, 8), ({"SLURM_NTASKS_PER_NODE": "4(x2)"}, 1)],
)
def test_ranks_that_share_the_memory_are_counted(environ, ranks):
    assert background.ranks_on_this_machine(environ) == ranks


def test_snapshot_uses_only_the_gpus_that_hold_its_tensors():
    devices = map(torch.device, ["cpu", "cuda:3", "mps", "cuda:1", "cuda:3"])
    assert gpus_among(devices) == [torch.device("cuda:3"), torch.device("cuda:1")]
    assert gpus_among([torch.device("cpu")]) == []


def test_saves_from_many_threads_are_all_whole():
    with futures.ThreadPoolExecutor(4) as pool:
        for future in pool.map(lambda n: torchward.save_async(noise(n << 16, n), f"{n}.pt"), range(1, 17)):
            future.result()
    assert all(torch.equal(torchward.load(f"{n}.pt"), noise(n << 16, n)) for n in range(1, 17))


@pytest.mark.parametrize("save", [torchward.save, torchward.save_async])
def test_failure_that_nobody_collected_is_raised_once_by_the_next_save_which_still_lands(save):
    futures.wait([torchward.save_async(1, "gone/a.pt")])
    with pytest.raises(torchward.SaveError) as caught:
        save(2, "b.pt")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, "gone/a.pt")
    assert torchward.load("b.pt") == 2
    save(3, "b.pt")


def test_failure_that_was_collected_is_not_raised_again():
    assert isinstance(torchward.save_async(1, "gone/a.pt").exception(), torchward.SaveError)
    torchward.save(2, "b.pt")


def test_wait_that_timed_out_collects_nothing(disk):
    future = torchward.save_async(1, "gone/a.pt")
    with pytest.raises(futures.TimeoutError):
        future.result(0)
    disk.set()
    futures.wait([future])
    with pytest.raises(torchward.SaveError):
        torchward.save(2, "b.pt")


def test_what_follows_a_save_runs_only_if_it_landed_and_may_fail_it():
    assert isinstance(background.save_then(1, "gone/a.pt", lambda: 1 / 0).exception(), torchward.SaveError)
    assert isinstance(background.save_then(1, "a.pt", lambda: 1 / 0).exception(), ZeroDivisionError)


def test_callback_may_save_again(disk):
    done = threading.Event()
    torchward.save_async(1, "a.pt").add_done_callback(lambda _: (torchward.save_async(2, "b.pt"), done.set()))
    torchward.save_async(3, "c.pt")
    disk.set()
    done.wait()
    assert torchward.load("b.pt") == 2


def test_ctrl_c_during_a_snapshot_saves_nothing_and_harms_no_later_save(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("torchward.serialization.snapshot._copy", lambda share: signal.raise_signal(signal.SIGINT))
        torchward.save_async(noise(1 << 20), "a.pt")
    assert gc.isenabled()
    torchward.save_async(2, "b.pt").result()
    assert os.listdir() == ["b.pt"]


@pytest.mark.parametrize(("ending", "code"), [("", 0), ("raise KeyboardInterrupt", -signal.SIGINT)])
def test_exit_waits_for_saves_even_those_of_exit_handlers(ending, code):
    text = f"""
atexit.register(torchward.save_async, big, "late.pt")
hold()
torchward.save_async(big, "a.pt")
{ending}
"""
    assert run(*script(text)).returncode == code
    assert is_big("a.pt") and is_big("late.pt")


def test_first_save_may_come_from_an_exit_handler():
    text = "atexit.register(lambda: torchward.save_async(big, 'late.pt'))"
    result = run(sys.executable, "-c", f"import atexit, torch, torchward; big = torch.arange(5 << 20); {text}")
    assert (result.returncode, result.stderr) == (0, "")
    assert is_big("late.pt")


def test_failure_at_exit_sets_the_code_and_the_job_still_ends_in_good_order():
    text = """
log = open("log", "w")
log.write("never flushed")
atexit.register(print, "handler ran")
hold()
torchward.save_async(1, "gone/a.pt")
"""
    result = run(*script(text))
    assert (result.returncode, result.stdout) == (1, "handler ran\n")
    assert "No such file or directory: 'gone/a.pt'" in result.stderr and "Traceback" not in result.stderr
    with open("log") as log:
        assert log.read() == "never flushed"


def test_multiprocessing_child_waits_and_fails_for_its_own_saves_only():
    text = """
def child(path):
    hold()
    torchward.save_async(big, path)
if __name__ == "__main__":
    failed = torchward.save_async(1, "gone/parent.pt")
    pending.wait_for()
    torch.set_num_threads(1)
    for method, path in (("fork", "fork.pt"), ("fork", "gone/a.pt"), ("spawn", "spawn.pt"), ("spawn", "gone/a.pt")):
        (process := multiprocessing.get_context(method).Process(target=child, args=(path,))).start()
        process.join()
        print(process.exitcode)
    failed.exception()
"""
    result = run(*script(text))
    assert (result.returncode, result.stdout.split()) == (0, ["0", "1", "0", "1"]), result.stderr
    assert is_big("fork.pt") and is_big("spawn.pt")


def test_loader_workers_may_fork_during_saves():
    text = """
loader = torch.utils.data.DataLoader(range(8), num_workers=2, multiprocessing_context="fork")
for step in range(6):
    future = torchward.save_async(big, f"{step}.pt")
    assert sum(loader) == 28
    while not future.done():
        os.waitpid(os.fork() or os._exit(0), 0)
"""
    result = run(*script(text))
    assert result.returncode == 0, result.stderr
    assert all(is_big(f"{step}.pt") for step in range(6))


def test_ctrl_c_while_exit_waits_gives_up_and_says_so():
    text = """
torchward.save("old", "a.pt")
hold(600)
torchward.save_async(big, "a.pt")
wait_for = pending.wait_for
pending.wait_for = lambda: (print(flush=True), wait_for())
"""
    with subprocess.Popen(script(text), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGINT)
        assert "abandoned" in job.communicate()[1]
    assert (job.returncode, torch.load("a.pt")) == (130, "old")


def test_save_is_done_at_once_where_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(pending, "_queue", pending._SaveQueue())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert torchward.save_async(torch.arange(5 << 20), "a.pt").done()
    assert is_big("a.pt")
    with pytest.raises(torchward.SaveError):
        torchward.save_async(1, "gone/a.pt")
