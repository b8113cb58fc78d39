"""Checkpoints that a script writes through a file of its own."""

import contextlib
import errno
import fcntl
import json
import os
import pickle
import shutil
import signal
import stat
import threading
import time
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
import torch

from tests.guard.jobs import (
    MB,
    Listener,
    dies_in_child,
    fill,
    forked,
    kill_self,
    leave_no_room_elsewhere,
    printed,
    protect,
    tmpfs,
)
from tests.storage.faults import held_open
from torchward.guard import recovery
from torchward.guard.saves.guarded_file import GuardedFile
from torchward.host.disks import file_systems
from torchward.storage import journal, syscalls
from torchward.storage.files import backup


def through_file(dump, mode="wb", **options):
    def write(path, array):
        with open(path, mode, **options) as file:
            dump(array, file)

    return write


def write_zip(path, array):
    with zipfile.ZipFile(path, "w") as archive:
        for number, part in enumerate(np.split(array, 4)):
            archive.writestr(zipfile.ZipInfo(str(number)), part.tobytes())


def copy_in(path, array):
    torch.save.__wrapped__(torch.from_numpy(array), source := Path(os.environ["SOURCES"], "source.pt"))
    shutil.copyfile(source, path)


WRITERS = {
    "torch.pt": through_file(lambda array, file: torch.save(torch.from_numpy(array), file)),
    "unbuffered.pt": through_file(lambda array, file: torch.save(torch.from_numpy(array), file), buffering=0),
    "pickle.pkl": through_file(lambda array, file: pickle.dump(np.split(array, 4), file)),
    "unclosed.pkl": lambda path, array: pickle.dump(array, open(path, "wb")),  # noqa: SIM115
    "save.npy": lambda path, array: np.save(path, array),
    "file.npy": through_file(lambda array, file: np.save(file, array)),
    "savez.npz": lambda path, array: np.savez(path, *np.split(array, 4)),
    "dump.joblib": lambda path, array: joblib.dump(array, path),
    "dump.json": through_file(lambda array, file: json.dump([f"{n:4094}" for n in array[::1024]], file), "w"),
    "archive.zip": write_zip,
    "model_best.pth.tar": copy_in,
    "bytes.pkl": lambda path, array: Path(path).write_bytes(pickle.dumps(array)),
}
REPEATABLE = [name for name in WRITERS if name not in ("unbuffered.pt", "dump.json", "archive.zip", "bytes.pkl")]
RESCUED = [name for name in WRITERS if name not in ("model_best.pth.tar", "bytes.pkl")]

each_writer = pytest.mark.parametrize("name", WRITERS)


@pytest.fixture(autouse=True)
def _own_folders(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SOURCES", str(tmp_path_factory.mktemp("sources")))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


def save(path, megabytes, value):
    WRITERS[path.name](path, np.full(int(megabytes * MB) // 4, value, np.float32))


def expected(tmp_path, name, megabytes, value):
    save(path := tmp_path / name, megabytes, value)
    return path.read_bytes()


def same(path, data):
    """`np.savez` puts the time into its archive."""
    return path.read_bytes() == data or (
        path.suffix == ".npz"
        and path.read_bytes()[200 : MB // 4] == data[200 : MB // 4]
        and path.stat().st_size == len(data)
    )


def kill_after(size):
    def write_rest(self):
        if self.tell() + len(self._rest) > size:
            os.write(self._fd(), self._rest[: size - self.tell()])
            kill_self()
        original(self)

    original, GuardedFile._write_rest = GuardedFile._write_rest, write_rest


@each_writer
@forked
def test_an_overwrite_gives_the_same_bytes_in_the_same_file_and_leaves_nothing_else(tmp_path, name):
    protect()
    (folder := tmp_path / "out").mkdir()
    save(path := folder / name, 1, 1)
    inode = path.stat().st_ino
    save(path, 2, 2)
    assert same(path, expected(tmp_path, name, 2, 2))
    assert (os.listdir(folder), path.stat().st_ino, recovery.recover()) == ([name], inode, [])


@each_writer
@forked
def test_the_old_file_survives_a_full_disk_and_the_verdict_says_so(tmp_path, name):
    disk, run = tmpfs(tmp_path / "disk", "size=3m"), Listener()
    protect()
    save(path := disk / name, 1, 1)
    old = path.read_bytes()
    with pytest.raises((OSError, RuntimeError), match="No space left") as caught:
        save(path, 4, 2)
    del caught  # Its traceback holds an unclosed file.
    recovery.settle_postponed()
    assert (path.read_bytes() == old, os.listdir(disk)) == (True, [name])
    finding = run.events("save-failed")[-1]["finding"]
    assert finding["cause"] == "disk-full" and "put back" in " ".join(finding["details"])
    rescued = list(Path(os.environ["XDG_STATE_HOME"]).glob("torchward/rescued/*/*"))
    assert [same(copy, expected(tmp_path, name, 4, 2)) for copy in rescued] == [True] * (name in RESCUED)


@pytest.mark.parametrize("moment", [0, 100, MB])
@each_writer
@forked
def test_the_old_file_is_put_back_after_a_kill(tmp_path, name, moment):
    protect()
    save(path := tmp_path / name, 1, 1)
    old = path.read_bytes()
    assert dies_in_child(lambda: (kill_after(moment), save(path, 2, 2))) == signal.SIGKILL
    assert path.stat().st_size == moment
    [said] = recovery.recover()
    assert (path.read_bytes() == old, "put back" in said, recovery.recover()) == (True, True, [])
    assert [other for other in os.listdir(tmp_path) if not other.endswith(".set-aside")] == [name]


@each_writer
@forked
def test_a_file_that_fits_only_in_the_old_ones_place_is_saved_as_without_torchward(tmp_path, name, capfd):
    disk = tmpfs(tmp_path / "disk", "size=4m")
    protect()
    for megabytes in (1, 3.5, 3.5):  # First the backup has to move away, then it never fits beside the file.
        save(path := disk / name, megabytes, megabytes)
    assert same(path, expected(tmp_path, name, 3.5, 3.5))
    assert (os.listdir(disk), capfd.readouterr().err) == ([name], "")


@pytest.mark.parametrize(("name", "exists"), [*((name, True) for name in WRITERS), *((n, False) for n in REPEATABLE)])
@forked
def test_a_save_spills(tmp_path, spill, name, exists):
    disk = tmpfs(tmp_path / "disk", "size=3m")
    protect(spill_dir=spill)
    if exists:
        save(disk / name, 1, 1)
    save(path := disk / name, 4, 2)
    assert path.is_symlink() and same(path, expected(tmp_path, name, 4, 2))
    assert os.listdir(disk) == [name]


@pytest.mark.parametrize("exists", [True, False])
@forked
def test_a_save_waits_for_room(tmp_path, exists):
    def make_room():
        while not run.events("trouble"):
            time.sleep(0.02)
        filler.unlink()

    disk, run = tmpfs(tmp_path / "disk", "size=4m"), Listener()
    protect(wait_for_space=300)
    if exists:
        save(disk / "pickle.pkl", 1, 1)
    filler = fill(disk)
    threading.Thread(target=make_room).start()
    save(disk / "pickle.pkl", 2, 2)
    assert same(disk / "pickle.pkl", expected(tmp_path, "pickle.pkl", 2, 2))


@forked
def test_a_new_file_that_does_not_fit_is_rescued_and_not_left_cut(tmp_path):
    disk = tmpfs(tmp_path / "disk", "size=1m")
    protect()
    with pytest.raises(OSError) as caught:
        save(disk / "save.npy", 2, 2)
    [copy] = Path(os.environ["XDG_STATE_HOME"]).glob("torchward/rescued/*/*")
    assert (np.load(copy)[-1], os.listdir(disk)) == (2, [])
    assert f"mv {copy} {disk / 'save.npy'}" in printed(caught.value)


@forked
def test_with_no_room_anywhere_the_warning_comes_before_the_overwrite(tmp_path):
    leave_no_room_elsewhere(tmp_path)
    disk, run = tmpfs(tmp_path / "disk", "size=3m"), Listener()
    protect()
    save(path := disk / "pickle.pkl", 2, 1)
    dies_in_child(lambda: (kill_after(0), save(path, 2, 2)))
    assert "about to be overwritten" in run.events("notice")[0]["text"]


@pytest.mark.parametrize("error", [KeyboardInterrupt, pickle.PicklingError])
@pytest.mark.parametrize(
    "dump",
    [torch.save, lambda obj, file: pickle.Pickler(file).dump(obj), lambda obj, file: np.savez(file, *obj)],
    ids=["torch", "Pickler", "savez"],
)
@forked
def test_the_old_file_survives_an_exception_in_the_serializer(tmp_path, dump, error):
    class Fails:
        def __reduce__(self):
            raise error

    protect()
    through_file(dump)(path := tmp_path / "a", [np.zeros(MB)])
    old = path.read_bytes()
    with pytest.raises(error):
        through_file(dump)(path, [np.ones(MB), Fails()])
    recovery.settle_postponed()  # As at exit. `Pickler.dump` is not known as a serializer until then.
    assert path.read_bytes() == old


@forked
def test_a_complete_file_stays_whatever_happens_before_it_is_closed(tmp_path):
    def save_then(value, action):
        with open(path, "wb") as file:
            torch.save(value, file)
            action()

    protect()
    torch.save(1, path := tmp_path / "a.pt")
    with pytest.raises(ZeroDivisionError):
        save_then(2, lambda: 1 / 0)
    assert torch.load(path) == 2
    dies_in_child(lambda: save_then(3, kill_self))
    assert (recovery.recover(), torch.load(path), os.listdir(tmp_path)) == ([], 3, ["a.pt"])


@forked
def test_a_backup_is_never_put_over_a_newer_good_file(tmp_path):
    protect()
    save(path := tmp_path / "pickle.pkl", 1, 1)
    dies_in_child(lambda: (kill_after(100), save(path, 1, 2)))
    with path.open("r+b") as file:
        file.write(newer := pickle.dumps([0] * 1000))
    assert (recovery.recover(), path.read_bytes(), os.listdir(tmp_path)) == ([], newer, [path.name])


@forked
def test_a_checkpoint_of_several_pickles_is_put_back_but_a_log_of_pickles_is_not(tmp_path):
    def write(path, records, value, die=False):
        with open(path, "wb") as file:
            for _ in range(records):
                pickle.dump([value] * 100, file)
            if die:
                file.write(pickle.dumps([value] * 100)[:50])
                file.flush()
                kill_self()

    protect()
    for path, records, survivor in ((tmp_path / "ckpt", 3, 1), (tmp_path / "log", 100, 2)):
        write(path, records, 1)
        dies_in_child(lambda path=path: write(path, 2, 2, die=True))
        recovery.recover()
        assert pickle.loads(path.read_bytes())[0] == survivor


@pytest.mark.parametrize("mode", ["w", "wb"])
@pytest.mark.parametrize("line", ["step 1\n", '{"step": 1}\n', "[INFO] step 1\n"])
@forked
def test_a_killed_jobs_log_is_the_new_one(tmp_path, mode, line):
    def log():
        file = open(path, mode)  # noqa: SIM115
        file.write(line.encode() if "b" in mode else line)
        file.flush()
        kill_self()

    (path := tmp_path / "train.log").write_text(line * 50)
    protect()
    dies_in_child(log)
    assert (recovery.recover(), path.read_text(), os.listdir(tmp_path)) == ([], line, ["train.log"])


@pytest.mark.parametrize("held", [False, True])
@forked
def test_a_large_file_is_backed_up_by_a_rename_unless_someone_has_it_open(tmp_path, held):
    backup._RENAME_ABOVE_BYTES = MB
    protect()
    save(path := tmp_path / "torch.pt", 2, 1)
    path.chmod(0o640)
    inode, reader = path.stat().st_ino, open(path, "rb") if held else None  # noqa: SIM115
    dies_in_child(lambda: (kill_after(100), save(path, 2, 2)))
    assert (path.stat().st_ino == inode, stat.S_IMODE(path.stat().st_mode)) == (held, 0o640)
    assert reader is None or len(reader.read()) == 100
    recovery.recover()
    assert (torch.load(path)[0], stat.S_IMODE(path.stat().st_mode), os.listdir(tmp_path)) == (1, 0o640, [path.name])


@forked
def test_a_hard_link_gets_the_old_contents_back_too(tmp_path):
    protect()
    save(path := tmp_path / "torch.pt", 1, 1)
    os.link(path, tmp_path / "best.pt")
    dies_in_child(lambda: (kill_after(100), save(path, 1, 2)))
    recovery.recover()
    assert torch.load(tmp_path / "best.pt")[0] == 1 and path.samefile(tmp_path / "best.pt")


@forked
def test_a_live_writer_is_left_alone(tmp_path):
    protect()
    torch.save(1, path := tmp_path / "a.pt")
    with open(path, "wb") as file:
        dies_in_child(recovery.recover)
        torch.save(2, file)
    assert torch.load(path) == 2


@forked
def test_a_failed_file_that_is_closed_late_does_not_undo_the_next_save(tmp_path):
    protect()
    save(path := tmp_path / "pickle.pkl", 1, 1)
    first = open(path, "wb")  # noqa: SIM115
    with pytest.raises(TypeError):
        pickle.dump(threading.Lock(), first)
    with open(path, "wb") as second:
        first.close()
        pickle.dump(2, second)
    assert (pickle.loads(path.read_bytes()), os.listdir(tmp_path)) == (2, [path.name])


@pytest.mark.parametrize("megabytes", [3.5, 5])
@forked
def test_where_a_full_disk_is_reported_late_no_byte_is_lost(tmp_path, megabytes):
    """NFS accepts a write into the page cache, and drops it when the server refuses it. Here every fsync does that."""

    def fsync(fd):
        if os.fstat(fd).st_dev == disk.stat().st_dev and sum(p.stat().st_size for p in disk.iterdir()) > 4 * MB:
            os.ftruncate(fd, 0)
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    disk = tmpfs(tmp_path / "disk", "size=32m")
    file_systems._by_device[disk.stat().st_dev], syscalls.fsync = file_systems.FileSystem("nfs4"), fsync
    protect()
    save(path := disk / "pickle.pkl", 1, 1)
    with contextlib.suppress(OSError):
        save(path, megabytes, 2)
    assert same(path, expected(tmp_path, path.name, *((3.5, 2) if megabytes < 4 else (1, 1))))


@forked
def test_several_arrays_in_one_file_are_put_back_after_a_kill_between_them(tmp_path):
    def write(value, between):
        with open(path, "wb") as file:
            np.save(file, [value]), between(), np.save(file, [value])

    path = tmp_path / "a.npy"
    protect()
    write(1, list)
    dies_in_child(lambda: write(2, kill_self))
    recovery.recover()
    assert np.load(path) == [1]


@forked
def test_the_first_of_several_objects_is_not_offered_as_a_rescue_copy(tmp_path):
    def write(megabytes):
        with open(disk / "a.pkl", "wb") as file:
            pickle.dump(bytes(megabytes * MB), file), pickle.dump("step", file)

    disk = tmpfs(tmp_path / "disk", "size=3m")
    protect()
    write(1)
    with pytest.raises(OSError) as caught:
        write(4)
    assert "complete copy" not in printed(caught.value) and (disk / "a.pkl").stat().st_size < 2 * MB


@pytest.mark.parametrize(
    ("mode", "old"), [("wb", bytes(100)), ("wb", bytes(17 * MB)), ("w", b"{}"), ("w", b"a log")], ids=len
)
@forked
def test_a_backup_leaves_the_scripts_lockf_lock_in_place(tmp_path, mode, old):
    def take_lock():
        with open(path, "r+b") as other, pytest.raises(OSError):
            fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        kill_self()

    protect()
    path = tmp_path / "state"
    with open(path, "ab") as lock:
        for _ in range(3):
            os.write(lock.fileno(), old)
            fcntl.lockf(lock, fcntl.LOCK_EX)
            with open(path, mode):
                assert dies_in_child(take_lock) == signal.SIGKILL
                assert len(held_open(path)) == 3
                backups = [os.path.getsize(entry.write.copy) for entry in journal._open_entries]
                assert backups == ([] if old == b"a log" else [len(old)])


@forked
def test_a_new_file_is_not_said_to_have_lost_its_contents(tmp_path):
    disk = tmpfs(tmp_path / "disk", "size=1m")
    protect()
    with pytest.raises(RuntimeError) as caught, open(disk / "new.pt", "wb") as file:
        torch.save(torch.zeros(MB), file)
    assert "The work is not lost" in printed(caught.value) and "is gone" not in printed(caught.value)
