import errno
import os
import signal
import stat
import subprocess
import sys
import tempfile
import time

import pytest

from tests.storage.faults import TORN, each_failure, held_open, intercepted, power_losses
from torchward.storage import tempfiles
from torchward.storage.files import commit as commit_module
from torchward.storage.files.commit import commit

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

OLD, NEW = b"old" * 2000, b"new" * 3000


@pytest.fixture(params=["unnamed", "named"])
def drafts(request, monkeypatch):
    """Both kinds of draft: `O_TMPFILE`, and the temporary name that NFS, macOS and Windows need."""
    monkeypatch.setattr(tempfiles, "_REST_FACTOR", 0)
    if request.param == "named":
        monkeypatch.setattr(commit_module, "_O_TMPFILE", 0)


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.pt"
    path.write_bytes(OLD)
    return path


def save(path, data=NEW, **options):
    with commit(str(path), **options) as draft:
        draft.write(data[:100])
        draft.write(data[100:])


def script(text):
    return [sys.executable, "-c", f"import os, sys\nfrom torchward.storage.files.commit import commit\n{text}"]


@pytest.mark.parametrize("old", [OLD, None], ids=["overwrite", "new"])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "io"), OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_path_is_whole_whichever_call_fails(drafts, path, old, error):
    def prepare():
        path.write_bytes(old) if old else path.unlink(missing_ok=True)

    failed = set()
    for call, raised in each_failure(prepare, lambda: save(path, size=len(NEW)), error):
        failed.add(call)
        assert (path.read_bytes() if path.exists() else None) in ([old, NEW] if raised else [NEW])
        assert raised or call == "open", "only O_TMPFILE may fail unreported"
        assert set(os.listdir(path.parent)) <= {path.name}
        assert held_open(path.parent) == []
    assert failed >= {"open", "fallocate", "write", "fsync", "close"}


@pytest.mark.parametrize("old", [OLD, None], ids=["overwrite", "new"])
def test_path_is_whole_after_a_power_loss_at_any_point(drafts, path, old):
    if old is None:
        path.unlink()
    outcomes = power_losses(path.parent, lambda: save(path))
    assert {tree.get("model.pt") for _, tree in outcomes} == {old, NEW}
    assert [tree for finished, tree in outcomes if finished] == [{"model.pt": NEW}]


def test_the_replay_catches_a_save_that_is_not_synced(drafts, path):
    outcomes = power_losses(path.parent, lambda: save(path, durable=False))
    assert TORN in {tree["model.pt"] for _, tree in outcomes}


def test_failed_sync_is_not_retried(drafts, path):
    syncs = []

    def around(name, call, arguments):
        if name != "fsync":
            return call(*arguments)
        syncs.append(arguments)
        raise OSError(errno.EIO, "io")

    with intercepted(around), pytest.raises(OSError, match="io"):
        save(path)
    assert len(syncs) == 1
    assert path.read_bytes() == OLD


@pytest.mark.parametrize("missing", ["fallocate", "fsync", "link", "replace"])
def test_file_system_may_lack_a_feature(drafts, path, missing):
    def around(name, call, arguments):
        if name == missing:
            raise OSError(errno.ENOTSUP, "not supported")
        return call(*arguments)

    with intercepted(around):
        save(path, size=len(NEW))
    assert path.read_bytes() == NEW
    assert os.listdir(path.parent) == [path.name]


def test_short_writes_lose_no_bytes(path):
    def around(name, call, arguments):
        return call(arguments[0], arguments[1][:7]) if name == "write" else call(*arguments)

    with intercepted(around):
        save(path)
    assert path.read_bytes() == NEW


def test_mode_and_symlink_are_kept(drafts, path):
    path.chmod(0o640)
    link = path.with_name("last.pt")
    link.symlink_to(path.name)
    save(link)
    assert link.is_symlink()
    assert path.read_bytes() == NEW
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_dangling_symlink_gets_its_file(tmp_path):
    (tmp_path / "last.pt").symlink_to("model.pt")
    save(tmp_path / "last.pt")
    assert (tmp_path / "model.pt").read_bytes() == NEW


def test_new_file_has_the_mode_of_a_plain_open(drafts, path):
    save(path.with_name("new.pt"))
    assert path.with_name("new.pt").stat().st_mode == path.stat().st_mode


@pytest.mark.skipif(not hasattr(os, "geteuid") or os.geteuid() != 0, reason="only root can give a file away")
def test_owner_is_kept(drafts, path):
    os.chown(path, 1234, 5678)
    save(path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


@pytest.mark.parametrize("data", [NEW, b"shorter" * 20, b""])
def test_hard_link_sees_the_new_bytes(drafts, path, data):
    os.link(path, path.with_name("best.pt"))
    save(path, data)
    assert path.with_name("best.pt").read_bytes() == data


def test_hard_linked_file_survives_a_writer_that_fails(drafts, path):
    os.link(path, path.with_name("best.pt"))
    with pytest.raises(ValueError), commit(str(path)) as draft:
        draft.write(NEW)
        raise ValueError
    assert path.read_bytes() == OLD


def test_open_handle_sees_the_new_bytes(drafts, tmp_path):
    with tempfile.NamedTemporaryFile(dir=tmp_path) as file:
        save(file.name)
        assert file.read() == NEW


def test_deleted_file_is_reached_through_proc(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        file.write(NEW * 2)
        file.seek(0)
        save(f"/proc/self/fd/{file.fileno()}")
        assert file.read() == NEW
    assert os.listdir(tmp_path) == []


def test_pipe_stays_a_pipe(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with subprocess.Popen(["cat", pipe], stdout=subprocess.PIPE) as reader:
        save(pipe, size=len(NEW))
        assert reader.stdout.read() == NEW
    assert pipe.is_fifo()


def test_bind_mounted_file_is_written_through(mounts, path):
    mounted = path.with_name("mounted.pt")
    mounted.touch()
    mounts.run("mount", "--bind", path, mounted, check=True)
    mounts.run(*script("with commit(sys.argv[1]) as draft: draft.write(b'new')"), mounted, check=True)
    assert path.read_bytes() == b"new"
    assert sorted(os.listdir(path.parent)) == ["model.pt", "mounted.pt"]


@pytest.mark.parametrize(("file_mode", "folder_mode", "expected"), [(0o444, 0o700, OLD), (0o644, 0o500, b"new")])
def test_permissions_mean_what_they_do_for_a_plain_write(mounts, path, file_mode, folder_mode, expected):
    path.chmod(file_mode)
    path.parent.chmod(folder_mode)
    without_privilege = ["unshare", "-U", "--map-user=1000", "--map-group=1000"]
    result = mounts.run(*without_privilege, *script("with commit(sys.argv[1]) as draft: draft.write(b'new')"), path)
    path.parent.chmod(0o700)
    assert path.read_bytes() == expected
    assert ("PermissionError" in result.stderr) == (expected == OLD)


def test_old_file_survives_a_full_disk(drafts, mounts, tmp_path):
    path = mounts.tmpfs(tmp_path, "size=64k") / "model.pt"
    path.write_bytes(OLD)
    for options in ({}, {"size": 1 << 20}, {"size": 1 << 20, "in_place": True}):
        with pytest.raises(OSError) as raised:
            save(path, bytes(1 << 20), **options)
        assert raised.value.errno == errno.ENOSPC
        assert path.read_bytes() == OLD
        assert os.listdir(path.parent) == [path.name]


def test_file_that_fits_only_in_place_can_be_written_there(mounts, tmp_path):
    path = mounts.tmpfs(tmp_path, "size=64k") / "model.pt"
    path.write_bytes(bytes(48_000))
    save(path, b"x" * 60_000, size=60_000, in_place=True)
    assert path.read_bytes() == b"x" * 60_000


def test_interrupted_write_in_place_leaves_no_mixture_of_old_and_new(path):
    with pytest.raises(KeyboardInterrupt), commit(str(path), size=len(OLD), in_place=True) as draft:
        draft.write(NEW[:99])
        raise KeyboardInterrupt
    assert b"old" not in path.read_bytes()


def test_killed_writers_draft_is_swept_and_a_live_ones_is_not(drafts, path):
    code = (
        "sys.modules[commit.__module__]._O_TMPFILE = 0\nwith commit(sys.argv[1]) as draft: print(flush=True); input()"
    )
    with subprocess.Popen([*script(code), path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        save(path)
        assert len(os.listdir(path.parent)) == 2
        assert [*path.parent.glob("*.pt"), *path.parent.glob("*model*"), *path.parent.glob("*.tmp")] == [path, path]
        writer.send_signal(signal.SIGKILL)
    save(path.with_name("other.pt"))
    assert sorted(os.listdir(path.parent)) == ["model.pt", "other.pt"]


def test_another_machines_draft_is_swept_only_when_old(drafts, path):
    stray = path.with_name(".torchward-00000000-0123456789abcdef~")
    stray.touch()
    save(path)
    assert stray.exists()
    long_ago = time.time() - 2 * tempfiles.ABANDONED_AFTER_SECONDS
    os.utime(stray, (long_ago, long_ago))
    save(path)
    assert not stray.exists()


def test_last_of_two_writers_wins(drafts, tmp_path):
    path = tmp_path / "model.pt"
    with commit(str(path)) as slow:
        slow.write(NEW)
        save(path, OLD)
    assert path.read_bytes() == NEW
    assert os.listdir(tmp_path) == [path.name]


def test_forked_child_does_not_hold_the_draft(drafts, path):
    with commit(str(path)) as draft:
        draft.write(NEW)
        if (pid := os.fork()) == 0:
            os._exit(os.path.exists(f"/proc/self/fd/{draft.fd}"))
        assert os.waitpid(pid, 0)[1] == 0
    assert path.read_bytes() == NEW
