"""Saves that cannot end in a rename, and saves that fail: a complete copy exists at every moment."""

import errno
import os
import signal
import stat
import struct
import subprocess
from pathlib import Path

import pytest
import torch

import torchward
from tests.guard.jobs import (
    MB,
    Listener,
    dies_in_child,
    fill,
    forked,
    give_up_privileges,
    kill_self,
    leave_no_room_elsewhere,
    printed,
    protect,
    run_guarded,
    tmpfs,
)
from tests.storage.faults import intercepted
from torchward.guard import recovery
from torchward.storage import places, syscalls

pytestmark = pytest.mark.usefixtures("either_writer", "state")


@pytest.fixture
def state(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("state")))
    return folder / "torchward"


def tensor(megabytes, value):
    return torch.full((int(megabytes * MB) // 4,), float(value))


def kill_at_each_call(action):
    """Run `action` in a child once for each call that changes a disk, killed there. Yields after each kill."""
    for index in range(1000):

        def run(index=index):
            calls = iter(range(1000))
            with intercepted(lambda name, call, arguments: kill_self() if next(calls) == index else call(*arguments)):
                action()

        if dies_in_child(run) != signal.SIGKILL:
            assert index > 5
            return
        yield


@pytest.mark.parametrize("why", ["no room", "hard link", "closed folder"])
@forked
def test_every_kill_in_a_save_that_is_copied_in_is_recovered(tmp_path, state, why):
    disk = tmpfs(tmp_path / "disk", "size=512k" if why == "no room" else "size=2m")
    protect()
    torch.save(tensor(0.3, 1), path := disk / "a.pt")
    names = [path]
    if why == "hard link":
        os.link(path, disk / "best.pt")
        names.append(disk / "best.pt")
    elif why == "closed folder":
        disk.chmod(0o555)
        give_up_privileges()
    completed = 0
    for _ in kill_at_each_call(lambda: torch.save(tensor(0.3, 2), path)):
        completed += len(recovery.recover())
        assert {torch.load(name).mean().item() for name in names} in ({1}, {2})
        torch.save(tensor(0.3, 1), path)
    assert completed and torch.load(path)[0] == 2
    assert [file for file in (*disk.iterdir(), *state.glob("copies/*")) if file.stat().st_size > 1000] in (
        names,
        names[::-1],
    )


@forked
def test_a_safety_copy_is_not_put_over_a_newer_good_file(tmp_path):
    def killed_in_the_copy():
        syscalls.ftruncate = lambda fd, size: (os.ftruncate(fd, size), os.fstat(fd).st_ino == inode and kill_self())
        torch.save(tensor(0.3, 2), path)

    disk = tmpfs(tmp_path / "disk", "size=512k")
    protect()
    torch.save(tensor(0.3, 1), path := disk / "a.pt")
    inode = path.stat().st_ino
    dies_in_child(killed_in_the_copy)
    assert path.stat().st_size == 0
    torch.save.__wrapped__(tensor(0.3, 3), path)
    assert (recovery.recover(), torch.load(path)[0]) == ([], 3)


@forked
def test_with_no_room_anywhere_the_warning_comes_before_the_truncation(tmp_path):
    def overwrite():
        syscalls.ftruncate = lambda fd, size: kill_self() if os.fstat(fd).st_ino == inode else os.ftruncate(fd, size)
        torch.save(tensor(0.3, 2), path)

    leave_no_room_elsewhere(tmp_path)
    disk, run = tmpfs(tmp_path / "disk", "size=512k"), Listener()
    protect()
    torch.save(tensor(0.3, 1), path := disk / "a.pt")
    inode = path.stat().st_ino
    assert dies_in_child(overwrite) == signal.SIGKILL
    assert "about to be overwritten" in run.events("notice")[0]["text"]


@forked
def test_a_reader_does_not_prevent_the_rename(tmp_path):
    protect()
    torch.save(1, path := tmp_path / "a.pt")
    with open(path, "rb") as reader:
        torch.save(2, path)
        assert (torch.load(reader), torch.load(path)) == (1, 2)


@forked
def test_the_old_file_is_not_touched_to_find_out_whether_there_is_room(tmp_path):
    def around(name, call, arguments):
        if isinstance(arguments[0], int) and os.fstat(arguments[0]).st_ino == path.stat().st_ino and name != "close":
            touched.append(name)
        return call(*arguments)

    disk, touched = tmpfs(tmp_path / "disk", "size=4m"), []
    protect()
    torch.save(tensor(1, 1), path := disk / "a.pt")
    for _ in ("with another place for a copy", "without one"):
        with intercepted(around), pytest.raises(RuntimeError, match=r"No space left|iostream|unexpected pos"):
            torch.save(tensor(6, 2), path)
        leave_no_room_elsewhere(tmp_path)
    assert touched == []


@pytest.mark.parametrize("library", [False, True])
@forked
def test_a_failed_save_leaves_one_private_rescue_copy_until_a_newer_save_is_complete(tmp_path, state, library):
    disk = tmpfs(tmp_path / "disk", "size=2m")
    protect()
    save, filler = torchward.save if library else torch.save, fill(disk)
    for value in (1, 2):
        with pytest.raises((RuntimeError, OSError)) as caught:
            save(tensor(1, value), disk / "a.pt")
    save(1, tmp_path / "a.pt")
    [copy] = state.glob("rescued/*/*")
    assert (torch.load(copy)[0], stat.S_IMODE(copy.parent.stat().st_mode)) == (2, 0o700)
    filler.unlink()
    [command] = [line.strip() for line in printed(caught.value).splitlines() if line.strip().startswith("mv ")]
    subprocess.run(command.replace("mv", "cp", 1), shell=True, check=True)
    assert torch.load(disk / "a.pt")[0] == 2
    save(tensor(0.1, 3), disk / "a.pt")
    assert list(state.glob("rescued/*")) == []


@forked
def test_a_rescue_copy_needs_ample_room_and_memory_and_stays_off_a_pods_own_disk(tmp_path, state):
    def rescued():
        with pytest.raises(RuntimeError) as caught:
            torch.save(tensor(2, 1), disk / "a.pt")
        return "a complete copy is at" in printed(caught.value)

    disk = tmpfs(tmp_path / "disk", "size=1m")
    os.environ["TMPDIR"] = str(tmpfs(tmp_path / "tight", "size=3m"))
    os.environ["XDG_STATE_HOME"] = str(tmpfs(tmp_path / "memory", "size=32m"))
    protect()
    assert rescued()
    places.free_memory = lambda: 3 * MB
    assert not rescued()
    os.environ |= {"XDG_STATE_HOME": "/root/.local/state", "KUBERNETES_SERVICE_HOST": "localhost"}
    places.current_platforms = lambda: {"kubernetes"}
    assert places.spare_room("/") == 0


@forked
def test_the_library_spills_but_never_overwrites_in_place(tmp_path, spill):
    disk = tmpfs(tmp_path / "disk", "size=512k")
    torchward.save(tensor(0.3, 1), path := disk / "a.pt")
    with pytest.raises(torchward.SaveError) as caught:
        torchward.save(tensor(0.3, 2), path)
    assert (caught.value.errno, torch.load(path)[0]) == (errno.ENOSPC, 1)
    path.chmod(0o600)
    os.environ["TORCHWARD_SPILL_DIR"] = str(spill)
    torchward.save_async(tensor(0.3, 3), path).result()
    assert (path.is_symlink(), torch.load(path)[0], stat.S_IMODE(path.stat().st_mode)) == (True, 3, 0o600)


@pytest.mark.parametrize("own_acl", [False, True])
@forked
def test_an_overwrite_keeps_the_old_files_permissions_in_a_folder_with_a_default_acl(tmp_path, own_acl):
    def acl(user):
        entries = ((1, 6, -1), (2, 6, user), (4, 0, -1), (16, 6, -1), (32, 0, -1))
        return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)

    def permissions():
        return path.stat().st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)}

    torch.save(1, path := tmp_path / "a.pt")
    try:
        os.setxattr(tmp_path, "system.posix_acl_default", acl(1234))
    except OSError:
        pytest.skip("needs ACLs")
    if own_acl:
        os.setxattr(path, "system.posix_acl_access", acl(4321))
    before = permissions()
    protect()
    torch.save(2, path)
    assert (torch.load(path), permissions()) == (2, before)


def test_a_signal_handler_that_saves_during_the_first_save_is_protected(tmp_path, either_writer, request):
    if "torch's" in request.node.name:
        pytest.skip("a new process always uses torchward's writer")
    source = """
        import os, signal, sys, time, torch
        def save_again(*_):
            inode = os.stat("b.pt").st_ino
            torch.save(2, "b.pt")
            print(os.stat("b.pt").st_ino != inode)
        def signal_in_mid_import(event, args):
            if event == "import" and args[0] == "torchward.guard.saves.torch_writer":
                os.kill(os.getpid(), signal.SIGUSR1)
                time.sleep(0.1)
        open("b.pt", "w").close()
        signal.signal(signal.SIGUSR1, save_again)
        sys.addaudithook(signal_in_mid_import)
        torch.save(1, "a.pt")
    """
    result = run_guarded(tmp_path, source)
    assert (result.stdout, result.stderr, torch.load(Path(tmp_path, "a.pt"))) == ("True\n", "", 1)
