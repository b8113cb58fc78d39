import functools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import torchward
from tests.checkpoint import training
from tests.checkpoint.launching import Job, outcomes, results
from tests.checkpoint.test_checkpoints import listing
from torchward.checkpoint import preemption

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals")


def signal_group(number):
    """As torchrun does. Returns once the DataLoader's workers have had time to die of it."""
    workers = multiprocessing.active_children()
    os.killpg(0, number)
    for worker in workers:
        worker.join(60)


def preempted_at(folder, at, number, rank=0, **options):
    def during(step):
        if step == at and rank == (torch.distributed.get_rank() if torch.distributed.is_initialized() else 0):
            signal_group(number)

    training.train(folder, every=None, during=during, **options)


def exit_codes(*arguments, **options):
    return [getattr(outcome, "code", outcome) for outcome in outcomes(*arguments, **options)]


@pytest.mark.parametrize("number", preemption.STOP_SIGNALS)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_signal_to_the_whole_group_finishes_the_step_saves_and_exits(tmp_path, number, workers):
    job = {"workers": workers}
    assert exit_codes(1, preempted_at, tmp_path / "run", 4, number, job=job) == [128 + number]
    assert listing(tmp_path / "run") == ["step-00000004.pt"]
    _, expected = results(1, training.train, tmp_path / "unstopped", job=job)[0]
    assert results(1, training.train, tmp_path / "run", job=job) == [(list(range(5, 13)), expected)]


def test_a_signal_to_one_rank_stops_all_at_the_same_step(tmp_path):
    job = {"wrap": "ddp", "workers": 1}
    assert exit_codes(2, preempted_at, tmp_path / "run", 4, signal.SIGTERM, rank=1, job=job) == [143, 143]
    assert listing(tmp_path / "run") == ["step-00000004"]
    _, expected = results(2, training.train, tmp_path / "unstopped", job=job)[0]
    assert results(2, training.train, tmp_path / "run", job=job) == [(list(range(5, 13)), expected)] * 2


def with_a_worker_that_dies_first(folder, number, followed):
    if followed:
        preemption._SIGNAL_DELAY_SECONDS = 60
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    next(batches)
    with torchward.Checkpoints(folder) as checkpoints:
        for _ in checkpoints.steps({}, 9):
            worker = batches._workers[0].pid
            then = f"sleep 0.2; kill -{number} {os.getpid()}"
            subprocess.run(["sh", "-c", f"kill -{number} {worker}; {then if followed else ''}"], check=True)
            os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)


@pytest.mark.skipif(sys.platform != "linux", reason="needs waitid")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_that_reaches_a_worker_first_loses_no_step(tmp_path, number):
    assert exit_codes(1, with_a_worker_that_dies_first, tmp_path, int(number), True) == [128 + number]
    assert listing(tmp_path) == ["step-00000001.pt"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs waitid")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_worker_that_dies_alone_still_raises_as_in_torch(tmp_path, number):
    [error] = outcomes(1, with_a_worker_that_dies_first, tmp_path, int(number), False)
    assert f"is killed by signal: {signal.strsignal(number)}" in str(error)


def with_a_read_that_breaks_first(folder):
    preemption._SIGNAL_DELAY_SECONDS = 60
    state = {"loader": StatefulDataLoader(range(9), num_workers=1), "seen": []}
    with torchward.Checkpoints(folder) as checkpoints:
        for _ in checkpoints.steps(state, 9):
            batches = iter(state["loader"])
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # As if it had not come yet.
            batches._worker_result_queue._reader.poll(60)
            os.kill(batches._workers[0].pid, signal.SIGUSR1)
            batches._workers[0].join()
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGUSR1]).start()
            state["seen"] += next(batches).tolist()


def test_a_read_that_breaks_just_before_the_signal_loses_no_step(tmp_path):
    assert exit_codes(1, with_a_read_that_breaks_first, tmp_path) == [128 + signal.SIGUSR1]
    assert torch.load(tmp_path / "step-00000001.pt")["seen"] == [0]


def with_a_worker_that_dies_as_the_handler_starts(folder):
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    next(batches)

    def kill_on_entry(frame, event, argument):
        if frame.f_code is signal.getsignal(signal.SIGUSR1).__code__:
            sys.settrace(None)
            os.kill(batches._workers[0].pid, signal.SIGUSR1)
            os.waitid(os.P_PID, batches._workers[0].pid, os.WEXITED | os.WNOWAIT)

    with torchward.Checkpoints(folder) as checkpoints:
        for _ in checkpoints.steps({}, 9):
            sys.settrace(kill_on_entry)
            signal.raise_signal(signal.SIGUSR1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs waitid")
def test_a_worker_that_dies_while_the_signal_is_being_noted_loses_no_step(tmp_path):
    assert exit_codes(1, with_a_worker_that_dies_as_the_handler_starts, tmp_path) == [128 + signal.SIGUSR1]
    assert listing(tmp_path) == ["step-00000001.pt"]


def with_a_loader_outside_state(folder, batches_needed):
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    with torchward.Checkpoints(folder) as checkpoints:
        for step in checkpoints.steps({}, 9, every=2):
            next(batches)
            if step == 3:
                signal_group(signal.SIGTERM)
                for _ in range(batches_needed):
                    next(batches)


@pytest.mark.parametrize(("batches_needed", "newest"), [(0, "step-00000003.pt"), (9, "step-00000002.pt")])
def test_a_step_is_saved_only_if_it_can_end_without_dead_workers(tmp_path, batches_needed, newest):
    assert exit_codes(1, with_a_loader_outside_state, tmp_path, batches_needed) == [143]
    assert listing(tmp_path)[-1] == newest


def with_a_worker_that_dies_holding_its_lock(folder, kind):
    loader = kind(range(100), num_workers=1)
    batches = iter(loader)
    with torchward.Checkpoints(folder) as checkpoints:
        for _ in checkpoints.steps({"loader": loader} if kind is StatefulDataLoader else {}, 9):
            holder = multiprocessing.get_context("fork").Process(target=batches._workers_done_event._cond.acquire)
            holder.start()
            holder.join()
            signal_group(signal.SIGTERM)
            next(batches)


@pytest.mark.parametrize(
    ("kind", "saved"), [(StatefulDataLoader, ["step-00000001.pt"]), (torch.utils.data.DataLoader, [])]
)
def test_a_lock_that_a_dead_worker_holds_does_not_hang_the_job(tmp_path, kind, saved):
    assert exit_codes(1, with_a_worker_that_dies_holding_its_lock, tmp_path, kind) == [143]
    assert listing(tmp_path) == saved


def with_a_worker_that_dies_while_it_sends(folder):
    """A worker waits with half of a batch sent whenever its pipe is full."""

    def collate(batch):
        if not os.path.exists(f"{folder}.signalled"):
            while not os.path.exists(f"{folder}.read"):
                time.sleep(0.01)
            os.mkdir(f"{folder}.signalled")
            os.killpg(0, signal.SIGTERM)
        return batch

    def read(fd, size):
        os.makedirs(f"{folder}.read", exist_ok=True)
        return os.read(fd, size)

    state = {"loader": StatefulDataLoader(range(9), num_workers=1, collate_fn=collate), "seen": []}
    with torchward.Checkpoints(folder) as checkpoints:
        for _ in checkpoints.steps(state, 9):
            batches = iter(state["loader"])
            pipe = batches._worker_result_queue
            os.write(pipe._writer.fileno(), (1000).to_bytes(4, "big") + b"half")
            pipe._reader._recv = functools.partial(pipe._reader._recv, read=read)
            state["seen"] += next(batches)


def test_a_batch_that_a_dead_worker_left_half_sent_does_not_hang_the_job(tmp_path):
    assert exit_codes(1, with_a_worker_that_dies_while_it_sends, tmp_path / "run") == [143]
    assert torch.load(tmp_path / "run/step-00000001.pt")["seen"] == [0]


def with_a_worker_that_died_while_it_sent(folder):
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1, collate_fn=lambda batch: time.sleep(600)))
    with torchward.Checkpoints(folder) as checkpoints:
        for _ in checkpoints.steps({}, 9):
            os.write(batches._worker_result_queue._writer.fileno(), (1000).to_bytes(4, "big") + b"half")
            signal_group(signal.SIGTERM)
            next(batches)


def test_a_read_that_starts_after_the_workers_died_does_not_hang_the_job(tmp_path):
    assert exit_codes(1, with_a_worker_that_died_while_it_sent, tmp_path) == [143]


class Uneven(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(20 * torch.utils.data.get_worker_info().id))


def with_a_worker_whose_stream_has_ended(folder, kind):
    loader = kind(Uneven(), num_workers=2)
    state = {"seen": []} | ({"loader": loader} if kind is StatefulDataLoader else {})
    with torchward.Checkpoints(folder) as checkpoints:
        for _ in checkpoints.steps(state, 9):
            signal.raise_signal(signal.SIGTERM)
            batches = iter(loader)
            state["seen"] += next(batches).tolist()
            batches._workers[0].join()
            state["seen"] += torch.cat(list(batches)).tolist()


@pytest.mark.parametrize("kind", [StatefulDataLoader, torch.utils.data.DataLoader])
def test_a_worker_whose_stream_has_ended_is_not_taken_for_a_killed_one(tmp_path, kind):
    assert exit_codes(1, with_a_worker_whose_stream_has_ended, tmp_path, kind) == [143]
    assert torch.load(tmp_path / "step-00000001.pt")["seen"] == list(range(20))


def shuffled_epochs(folder, signalled):
    def start(worker):
        if signalled and state["epochs"] and not os.path.exists(f"{folder}.signalled"):
            os.mkdir(f"{folder}.signalled")
            os.killpg(0, signal.SIGTERM)

    torch.manual_seed(0)
    state = {"loader": StatefulDataLoader(range(9), 3, shuffle=True, num_workers=1, worker_init_fn=start), "epochs": []}
    with torchward.Checkpoints(folder) as checkpoints:
        for _ in checkpoints.steps(state, 3):
            state["epochs"].append([torch.cat(list(state["loader"])).tolist(), torch.rand(()).item()])
    return state["epochs"]


def test_a_signal_while_an_epoch_s_workers_start_loses_no_step(tmp_path):
    assert exit_codes(1, shuffled_epochs, tmp_path / "run", True) == [143]
    assert listing(tmp_path / "run") == ["step-00000002.pt"]
    expected = results(1, shuffled_epochs, tmp_path / "unstopped", False)
    assert results(1, shuffled_epochs, tmp_path / "run", False) == expected


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 9

    def __getitem__(self, index):
        return index + torch.rand(())


def persistent_epochs(folder, signalled, distributed):
    torch.manual_seed(0)
    sampler = StatefulDistributedSampler(range(9), num_replicas=1, rank=0) if distributed else None
    options = {"num_workers": 2, "persistent_workers": True}
    state = {"loader": StatefulDataLoader(Noisy(), 3, not distributed, sampler, **options), "epochs": []}
    with torchward.Checkpoints(folder) as checkpoints:
        for step in checkpoints.steps(state, 4):
            if signalled and step == 3:
                signal_group(signal.SIGTERM)
            if sampler:
                sampler.set_epoch(step)
            state["epochs"].append([torch.cat(list(state["loader"])).tolist(), torch.rand(()).item()])
    return state["epochs"]


@pytest.mark.parametrize("distributed", [False, True])
def test_a_signal_between_the_epochs_of_persistent_workers_loses_no_step(tmp_path, distributed):
    assert exit_codes(1, persistent_epochs, tmp_path / "run", True, distributed) == [143]
    assert listing(tmp_path / "run") == ["step-00000003.pt"]
    expected = results(1, persistent_epochs, tmp_path / "unstopped", False, distributed)
    assert results(1, persistent_epochs, tmp_path / "run", False, distributed) == expected


@pytest.fixture
def handled():
    """The signals that reach the job's own SIGUSR1 handler."""
    numbers = []
    before = signal.signal(signal.SIGUSR1, lambda number, frame: numbers.append(number))
    yield numbers
    signal.signal(signal.SIGUSR1, before)


def test_the_jobs_own_handler_runs_after_the_save_and_is_put_back(tmp_path, handled):
    handlers = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)
    with pytest.raises(SystemExit), torchward.Checkpoints(tmp_path) as checkpoints:
        for _ in checkpoints.steps({}, 9):
            signal.raise_signal(signal.SIGUSR1)
            assert handled == []
    assert handled == [signal.SIGUSR1]
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)) == handlers


def test_a_loop_of_ones_own_is_told_to_stop_and_left_to_end_as_it_likes(tmp_path, handled):
    with torchward.Checkpoints(tmp_path) as checkpoints:
        assert not checkpoints.should_stop()
        signal.raise_signal(signal.SIGUSR1)
        assert checkpoints.should_stop()
        checkpoints.save(1, {})
        assert checkpoints.should_stop()
    assert listing(tmp_path) == ["step-00000001.pt"]


def test_a_signal_that_nothing_asked_about_is_not_swallowed(tmp_path, handled):
    with pytest.raises(SystemExit) as caught, torchward.Checkpoints(tmp_path):
        signal.raise_signal(signal.SIGUSR1)
    assert caught.value.code == 128 + signal.SIGUSR1


def test_a_last_save_that_fails_does_not_pass_for_a_clean_stop(tmp_path, handled):
    with pytest.raises(torchward.SaveError), torchward.Checkpoints(tmp_path) as checkpoints:
        for _ in checkpoints.steps({}, 9):
            (tmp_path / "step-00000001.pt").mkdir()
            signal.raise_signal(signal.SIGUSR1)


def test_after_the_last_step_a_signal_is_not_held(tmp_path, handled):
    with torchward.Checkpoints(tmp_path) as checkpoints:
        list(checkpoints.steps({}, 1))
        signal.raise_signal(signal.SIGUSR1)
        assert handled == [signal.SIGUSR1]


def test_a_forked_child_can_still_be_terminated(tmp_path):
    context = multiprocessing.get_context("fork")
    with torchward.Checkpoints(tmp_path):
        started = context.Event()
        child = context.Process(target=lambda: (started.set(), time.sleep(60)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


def test_ctrl_c_saves_and_then_raises_keyboard_interrupt(tmp_path, capfd):
    with pytest.raises(KeyboardInterrupt) as caught, torchward.Checkpoints(tmp_path) as checkpoints:
        for _ in checkpoints.steps({}, 9):
            signal.raise_signal(signal.SIGINT)
    assert caught.value.code == 130
    assert listing(tmp_path) == ["step-00000001.pt"]
    assert "Press Ctrl-C again" in capfd.readouterr().err
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    with pytest.raises(KeyboardInterrupt), torchward.Checkpoints(tmp_path) as checkpoints:
        for _ in checkpoints.steps({}, 9):
            signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            pytest.fail("the step went on")
    assert listing(tmp_path) == []


def with_a_disk_that_hangs(folder):
    def hang(fd):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(600)

    with torchward.Checkpoints(folder) as checkpoints:
        for _ in checkpoints.steps({}, 9):
            os.fsync = os.fdatasync = hang
            signal.raise_signal(signal.SIGINT)


def test_a_second_ctrl_c_does_not_wait_for_a_slow_save(tmp_path):
    job = Job(1, with_a_disk_that_hangs, tmp_path)
    assert job.outcomes() == [None]
    assert job.processes[0].exitcode == 130


def test_ctrl_c_is_not_held_for_a_loop_that_never_asks(tmp_path):
    with pytest.raises(KeyboardInterrupt), torchward.Checkpoints(tmp_path):
        signal.raise_signal(signal.SIGINT)
        pytest.fail("the loop went on")


@pytest.mark.parametrize("number", preemption.STOP_SIGNALS)
def test_an_ignored_signal_stays_ignored(tmp_path, number):
    before = signal.signal(number, signal.SIG_IGN)
    try:
        for _ in torchward.Checkpoints(tmp_path).steps({}, 2):
            assert signal.getsignal(number) == signal.SIG_IGN
            signal.raise_signal(number)
    finally:
        signal.signal(number, before)
    assert listing(tmp_path) == ["step-00000002.pt"]


def with_output_that_closes(folder, open_output, number):
    reader, writer = open_output()
    os.dup2(writer, 1)
    os.dup2(writer, 2)
    for _ in torchward.Checkpoints(folder).steps({}, 9):
        os.close(reader)
        signal.raise_signal(number)
        os.write(1, b"loss 0.1\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs poll() on a terminal")
@pytest.mark.parametrize(("output", "name"), [("openpty", "SIGHUP"), ("pipe", "SIGINT")])
def test_a_step_that_prints_is_saved_after_its_terminal_or_pipe_has_closed(tmp_path, output, name):
    number = getattr(signal, name)
    assert exit_codes(1, with_output_that_closes, tmp_path, getattr(os, output), number) == [128 + number]
    assert listing(tmp_path) == ["step-00000001.pt"]
