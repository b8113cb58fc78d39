import contextlib
import errno
import io
import os
import pickle
import signal
import stat
import tempfile
import threading

import pytest
import torch

from tests.guard.jobs import (
    MB,
    Listener,
    dies_in_child,
    files_in,
    fill,
    forked,
    give_up_privileges,
    kill_self,
    leave_no_room_elsewhere,
    limit_file_size,
    mount,
    printed,
    protect,
    tmpfs,
)
from torchward.storage import syscalls

pytestmark = pytest.mark.usefixtures("either_writer")


class Acts:
    """Does something when it is pickled."""

    def __init__(self, action):
        self.action = action

    def __reduce__(self):
        self.action()
        return int, ()


def weights(megabytes, value=1.0):
    return {f"layer{n}": torch.full((MB // 4,), value) for n in range(megabytes)}


def value_in(path):
    return torch.load(path)["layer0"][0].item()


@forked
def test_every_kind_of_save_gives_torchs_bytes(tmp_path):
    base = torch.arange(12.0).view(3, 4)
    objects = {
        "model.v1.pt": torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)),
        "views": [base, base.T[1], base.to_sparse(), base.bfloat16(), base.cfloat().conj(), torch.empty(0)],
        "meta.pt": torch.empty(3, device="meta"),
        "quantized.pt": torch.quantize_per_tensor(base, 0.1, 0, torch.qint8),
        "модель.pt": base,
        "back\\slash.pt": 1,
        "large.pt": weights(18),
    }

    def save_all(folder):
        folder.mkdir()
        for name, obj in objects.items():
            torch.save(obj, folder / name)
        torch.save(obj=base, f=str(folder / "protocol.pt"), pickle_protocol=4)
        torch.save(base, folder / "legacy.pt", pickle, 2, False)
        for buffering in (0, -1):
            with open(folder / f"object{buffering}.pt", "wb", buffering=buffering) as file:
                torch.save(base, file)
        return files_in(folder)

    stock = save_all(tmp_path / "stock")
    protect()
    assert save_all(tmp_path / "guarded") == stock


@forked
def test_a_bad_call_raises_what_torch_raises(tmp_path):
    locked = tmp_path / "locked"
    locked.mkdir(0o555)
    (tmp_path / "read-only.pt").touch(0o444)
    give_up_privileges()
    names = ["missing/a.pt", "missing/ü.pt", "locked/a.pt", "read-only.pt", "locked", ".pt", "a" * 300]
    calls = [(1, tmp_path / name) for name in names]
    calls += [(1, ""), (1, None), (1, b"a.pt"), (threading.Lock(), tmp_path / "a.pt"), (1, tmp_path / "a.pt", 3)]

    def errors():
        raised = []
        for call in calls:
            with pytest.raises(Exception) as caught:
                torch.save(*call)
            raised.append((caught.type, str(caught.value).split("\ntorchward: ")[0].split(":")[0]))
        return raised

    stock = errors()
    protect()
    assert errors() == stock


@pytest.mark.parametrize("name", ["model.pt", "модель.pt"])
@pytest.mark.parametrize("zipped", [True, False])
@forked
def test_a_full_disk_keeps_the_old_file_and_torchs_exception_type_and_names_the_cause(tmp_path, name, zipped):
    path = tmpfs(tmp_path / "stock", "size=4m") / name
    with pytest.raises(Exception) as stock:
        torch.save(weights(6), path, _use_new_zipfile_serialization=zipped)
    disk, run = tmpfs(tmp_path / "disk", "size=4m"), Listener()
    protect()
    torch.save(weights(1), disk / name)
    with pytest.raises(stock.type) as caught:
        torch.save(weights(6, 2.0), disk / name, _use_new_zipfile_serialization=zipped)
    assert (os.listdir(disk), value_in(disk / name)) == ([name], 1.0)
    assert "No space left on device" in printed(caught.value)
    assert "needs 6.3 MB" in printed(caught.value) and "3.1 MB" in printed(caught.value)
    [failed] = run.events("save-failed")
    assert (failed["finding"]["cause"], failed["finding"]["confidence"]) == ("disk-full", "certain")


@pytest.mark.parametrize(
    ("options", "cause"), [("nr_inodes=1", "inodes-exhausted"), ("ro", "read-only-filesystem"), ("", "file-too-large")]
)
@forked
def test_other_faults_of_the_disk_get_their_own_cause(tmp_path, options, cause):
    disk = tmpfs(tmp_path / "disk", f"size=8m,{options}")
    limit_file_size(MB)
    protect()
    with pytest.raises(RuntimeError) as caught:
        torch.save(weights(2), disk / "model.pt")
    assert (f"{cause} (certain)" in printed(caught.value), os.listdir(disk)) == (True, [])


@forked
def test_a_file_object_on_a_full_disk_fails_with_the_cause_even_on_its_last_bytes(tmp_path):
    disk = tmpfs(tmp_path / "disk", "size=8k")
    protect()
    tensor = next(t for n in range(6000, 9000, 8) if size_of(t := torch.zeros(n, dtype=torch.uint8)) > 8192)
    with open(disk / "a.pt", "wb", buffering=0) as file, pytest.raises((RuntimeError, OSError)) as caught:
        torch.save(tensor, file)
    assert "disk-full (certain)" in printed(caught.value)


def size_of(obj):
    torch.save(obj, buffer := io.BytesIO())
    return buffer.tell()


@forked
def test_a_file_that_takes_a_little_at_a_time_loses_no_bytes():
    class Sipping(io.RawIOBase):
        data = b""

        def write(self, data):
            self.data += bytes(data[:1000])
            return min(len(data), 1000)

    protect()
    torch.save(torch.arange(5000), file := Sipping())
    assert torch.equal(torch.load(io.BytesIO(file.data)), torch.arange(5000))


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "the job's own"), ValueError()], ids=repr)
@forked
def test_an_error_while_pickling_is_raised_once_and_keeps_the_old_file(tmp_path, error):
    def fail():
        calls.append(1)
        raise error

    calls = []
    protect()
    torch.save(weights(1), tmp_path / "a.pt")
    with pytest.raises(type(error)) as caught:
        torch.save([weights(1, 2.0), Acts(fail)], tmp_path / "a.pt")
    assert (caught.value, calls, value_in(tmp_path / "a.pt"), os.listdir(tmp_path)) == (error, [1], 1.0, ["a.pt"])


@pytest.mark.parametrize("moment", ["fsync", "link", "replace"])
@forked
def test_a_kill_during_an_overwrite_leaves_the_old_file_and_nothing_that_lasts(tmp_path, moment):
    def overwrite():
        setattr(syscalls, moment, kill_self)
        torch.save(weights(1, 2.0), tmp_path / "a.pt")

    torch.save(weights(1), tmp_path / "a.pt")
    protect()
    assert dies_in_child(overwrite) == signal.SIGKILL
    assert (value_in(tmp_path / "a.pt"), list(tmp_path.glob("*.pt"))) == (1.0, [tmp_path / "a.pt"])
    torch.save(weights(1), tmp_path / "a.pt")
    assert os.listdir(tmp_path) == ["a.pt"]


@pytest.mark.parametrize("kind", [TimeoutError, RuntimeError])
@forked
def test_what_a_signal_handler_raises_inside_the_guard_reaches_the_job(tmp_path, kind):
    def handler(*_):
        raise kind("preempted")

    protect()
    torch.save(weights(1), tmp_path / "a.pt")
    signal.signal(signal.SIGUSR1, handler)
    syscalls.fsync = lambda fd: signal.raise_signal(signal.SIGUSR1)
    with pytest.raises(kind, match=r"^preempted$"):
        torch.save(weights(1, 2.0), tmp_path / "a.pt")
    assert value_in(tmp_path / "a.pt") == 1.0


@forked
def test_links_modes_and_open_files_behave_as_with_torch(tmp_path):
    path, bound = tmp_path / "a.pt", tmp_path / "bound.pt"
    for file in (path, bound, tmp_path / "source.pt"):
        file.touch(0o640)
    mount("--bind", tmp_path / "source.pt", bound)
    (tmp_path / "link.pt").symlink_to("a.pt")
    protect()
    torch.save(1, tmp_path / "link.pt")
    assert ((tmp_path / "link.pt").is_symlink(), torch.load(path), stat.S_IMODE(path.stat().st_mode)) == (
        True,
        1,
        0o640,
    )
    os.link(path, tmp_path / "hard.pt")
    torch.save(2, path)
    assert torch.load(tmp_path / "hard.pt") == 2
    torch.save(3, bound)
    assert torch.load(tmp_path / "source.pt") == 3
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        torch.save(4, file.name)
        assert torch.load(file) == 4
    torch.save(5, os.devnull)
    assert stat.S_ISCHR(os.stat(os.devnull).st_mode)


@forked
def test_a_tiny_new_file_has_torchs_mode_follows_a_dangling_link_and_is_never_left_cut(tmp_path):
    disk = tmpfs(tmp_path / "disk", "size=16k")
    torch.save(1, tmp_path / "stock.pt")
    protect()
    (disk / "link.pt").symlink_to("a.pt")
    for name in ("link.pt", "b.pt"):
        torch.save(1, disk / name)
    with pytest.raises(RuntimeError):
        torch.save(torch.zeros(4000), disk / "c.pt")
    assert sorted(os.listdir(disk)) == ["a.pt", "b.pt", "link.pt"]
    assert (disk / "b.pt").stat().st_mode == (tmp_path / "stock.pt").stat().st_mode


@forked
def test_a_checkpoint_loaded_with_mmap_can_be_saved_over_itself(tmp_path):
    protect()
    torch.save(weights(2), path := str(tmp_path / "a.pt"))
    torch.save({**torch.load(path, mmap=True), "step": 2}, path)
    assert (value_in(path), torch.load(path)["step"]) == (1.0, 2)


@forked
def test_a_file_that_fits_only_in_the_old_ones_place_is_overwritten_with_one_warning(tmp_path, capfd):
    leave_no_room_elsewhere(tmp_path)
    disk = tmpfs(tmp_path / "disk", "size=8m")
    protect()
    torch.save(weights(3), disk / "a.pt")
    fill(disk)
    torch.save(weights(3, 2.0), disk / "a.pt")
    torch.save(weights(2, 3.0), disk / "a.pt")
    torch.save.__wrapped__(weights(2, 3.0), tmp_path / "a.pt")
    assert (disk / "a.pt").read_bytes() == (tmp_path / "a.pt").read_bytes()
    assert capfd.readouterr().err.count("no room for a second copy") == 1


@forked
def test_a_kill_during_an_overwrite_in_place_leaves_no_mixture_that_loads(tmp_path):
    def overwrite():
        write = syscalls.write
        syscalls.write = lambda fd, data: kill_self() if os.lseek(fd, 0, os.SEEK_CUR) > MB else write(fd, data)
        torch.save(weights(3, 2.0), disk / "a.pt")

    disk = tmpfs(tmp_path / "disk", "size=4m")
    protect()
    torch.save(weights(3), disk / "a.pt")
    dies_in_child(overwrite)
    with contextlib.suppress(RuntimeError):
        assert len({tensor[-1].item() for tensor in torch.load(disk / "a.pt").values()}) == 1


@forked
def test_the_cause_reaches_the_parent_of_a_spawned_rank(tmp_path):
    disk = tmpfs(tmp_path / "disk", "size=1m")
    protect()
    with pytest.raises(torch.multiprocessing.ProcessRaisedException, match=r"disk-full \(certain\).*\n  needs 2.1 MB"):
        torch.multiprocessing.start_processes(lambda rank: torch.save(weights(2), disk / "a.pt"), start_method="fork")


@forked
def test_a_file_is_not_overwritten_in_place_under_tensors_that_are_mapped_from_it(tmp_path):
    disk = tmpfs(tmp_path / "disk", "size=4m")
    protect()
    torch.save(weights(3), path := str(disk / "a.pt"))
    with pytest.raises(RuntimeError):
        torch.save({"first": torch.zeros(1000), **torch.load(path, mmap=True)}, path)
    assert "first" not in torch.load(path)


@forked
def test_only_saves_that_matter_are_synced(tmp_path):
    def syncs(obj, name):
        synced.clear()
        torch.save(obj, tmp_path / name)
        return bool(synced)

    synced = []
    syscalls.fsync = synced.append
    for name in ("ckpt", "ckpt2"):
        (tmp_path / name).mkdir()
    protect(checkpoint_dir=tmp_path / "ckpt")
    assert [syncs(1, "new.pt"), syncs(1, "ckpt2/new.pt")] == [False, False]
    assert [syncs(1, "new.pt"), syncs(weights(17), "large.pt"), syncs(1, "ckpt/new.pt")] == [True, True, True]


@pytest.mark.parametrize(
    "victim",
    ["guard.saves.torch_save.archive_name", "storage.save.find_target", "storage.save.commit"],
)
@forked
def test_a_bug_in_the_guard_does_not_stop_a_save_or_repeat_it(tmp_path, capfd, monkeypatch, victim):
    pickled = []
    protect()
    (tmp_path / "a.pt").touch()
    monkeypatch.setattr(f"torchward.{victim}", None)
    for _ in range(2):
        torch.save([Acts(lambda: pickled.append(1)), 7], tmp_path / "a.pt")
    assert (torch.load(tmp_path / "a.pt", weights_only=False), pickled) == ([0, 7], [1, 1])
    assert capfd.readouterr().err.count("Going on without protection") == 1


@pytest.mark.parametrize("victim", ["full_disk.fallbacks._fall_back", "failure.WriteError.describe"])
@forked
def test_a_bug_in_the_guard_on_a_full_disk_neither_hides_the_failure_nor_costs_the_old_file(
    tmp_path, monkeypatch, victim
):
    disk = tmpfs(tmp_path / "disk", "size=4m")
    protect()
    torch.save(weights(1), disk / "a.pt")
    monkeypatch.setattr(f"torchward.storage.{victim}", None)
    with pytest.raises(RuntimeError):
        torch.save(weights(6, 2.0), disk / "a.pt")
    assert value_in(disk / "a.pt") == 1.0


@forked
def test_run_hears_of_each_checkpoint_but_not_of_each_of_a_burst_of_tiny_files(tmp_path):
    run = Listener()
    protect()
    os.chdir(tmp_path)
    torch.save(1, "a.pt")
    started, finished = run.events("save-")
    assert (started["path"], finished["bytes"]) == (str(tmp_path / "a.pt"), os.path.getsize("a.pt"))
    for number in range(400):
        torch.save(1, f"{number}.pt")
        run.lines()
    torch.save(weights(2), "last.pt")
    assert len(run.events("save-started")) == len(finished := run.events("save-finished")) < 200
    assert finished[-1]["path"] == str(tmp_path / "last.pt")


@forked
def test_the_death_of_a_worker_does_not_interrupt_a_save(tmp_path):
    def kill_worker():
        os.kill(worker := batches._workers[0].pid, signal.SIGKILL)
        os.waitid(os.P_PID, worker, os.WEXITED | os.WNOWAIT)
        signal.raise_signal(signal.SIGCHLD)

    protect(without=["workers"])
    batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
    torch.save([Acts(kill_worker), 7], tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt", weights_only=False) == [0, 7]
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        list(batches)


@forked
def test_torchscript_can_still_compile_a_save():
    def keep(tensor: torch.Tensor, path: str):
        torch.save(tensor, path)

    protect()
    assert "aten::save" in str(torch.jit.script(keep).graph)


@forked
def test_without_saves_torch_is_left_alone():
    stock = torch.save
    protect(without=["saves"])
    assert torch.save is stock


@forked
def test_a_change_of_folder_during_a_save_does_not_move_the_file(tmp_path, either_writer):
    class Wanders:
        def __reduce__(self):
            os.chdir(tmp_path / "elsewhere")
            return dict, ()

    (tmp_path / "elsewhere").mkdir()
    os.chdir(tmp_path)
    run = Listener()
    protect()
    torch.save(Wanders(), "model.pt")
    assert list(files_in(tmp_path)) == ["model.pt"]
    assert [event["path"] for event in run.events("save-")] == [str(tmp_path / "model.pt")] * 2
