import errno
import gzip
import io
import os
import pickle
import sys
import threading
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from torch.utils.serialization import config

import torchward
from tests.serialization.objects import Tagged, Wrapper, by_torch, noise, objects
from tests.storage.faults import each_failure, power_losses
from tests.support.processes import run
from torchward.record import channel
from torchward.serialization import archive
from torchward.storage.files import stream

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

STATE = {"weight": noise(70_000), "step": 3}


def save_async(obj, path, **options):
    torchward.save_async(obj, path, **options).result()


both = pytest.mark.parametrize("save", [torchward.save, save_async])


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "archive.pt").write_bytes(b"old")
    return path


@pytest.fixture(params=["fast", "plain"])
def route(request, monkeypatch):
    """Both writers, with buffers so small that `STATE` needs the threads."""
    monkeypatch.setattr(stream, "_BUFFER", 16 << 10)
    if request.param == "plain":
        monkeypatch.setattr(archive, "_matches_torch", lambda: False)


@settings(max_examples=60)
@given(objects)
def test_round_trips_agree_with_torchs(tmp_path_factory, obj):
    folder = tmp_path_factory.mktemp("round-trip")
    torch.save(obj, theirs := folder / "theirs.pt")
    torchward.save(obj, ours := folder / "ours.pt")
    save_async(obj, later := folder / "later.pt")
    with torch.serialization.safe_globals([Tagged, Wrapper]), config.patch("load.calculate_storage_offsets", True):
        expected = by_torch(torch.load(theirs))
        for loaded in (torch.load(ours), torch.load(later, mmap=True), torchward.load(theirs), torchward.load(ours)):
            assert by_torch(loaded) == expected


@both
@pytest.mark.parametrize("name", ["model.pt", "a.b.c", "bare", "modèle.pt", "back\\slash.pt", "x" * 250, ".hidden.pt"])
def test_file_is_torchs_whatever_its_name(save, name, tmp_path):
    torch.save(STATE, path := tmp_path / name)
    expected = path.read_bytes()
    path.unlink()
    save(STATE, path)
    assert path.read_bytes() == expected


def test_name_that_torch_refuses_is_saved(tmp_path):
    torchward.save(7, tmp_path / ".pt")
    assert torch.load(tmp_path / ".pt") == 7


@both
def test_file_of_many_buffers_is_torchs(save, path):
    save(obj := [noise(41 << 20), noise(5), noise(9 << 20, seed=1)], path)
    assert path.read_bytes() == by_torch(obj)


class OtherPickle:
    __name__ = "other"
    Pickler = pickle._Pickler


@both
@pytest.mark.parametrize(
    ("options", "context"),
    [
        ({"pickle_protocol": 4}, nullcontext),
        ({"pickle_module": OtherPickle()}, nullcontext),
        ({"_use_new_zipfile_serialization": False}, nullcontext),
        ({"_disable_byteorder_record": True}, nullcontext),
        ({}, lambda: config.patch("save.compute_crc32", False)),
        ({}, torch.serialization.skip_data),
    ],
    ids=["protocol", "module", "legacy", "byteorder", "no-crc", "skip-data"],
)
def test_each_option_of_torchs_is_obeyed(save, options, context, path):
    with context():
        save(STATE, path, **options)
        assert path.read_bytes() == by_torch(STATE, **options)


@both
@pytest.mark.parametrize("error", [OSError(errno.EIO, "io"), OSError(errno.EDQUOT, "quota")])
def test_path_is_whole_and_the_errno_true_whichever_call_fails(save, route, path, error):
    old, new = path.read_bytes(), by_torch(STATE)
    for call, raised in each_failure(lambda: path.write_bytes(old), lambda: save(STATE, path), error):
        assert path.read_bytes() in ([old, new] if raised else [new])
        assert os.listdir(path.parent) == [path.name]
        if raised or call != "open":
            assert (type(raised), raised.errno, raised.filename) == (torchward.SaveError, error.errno, str(path))


def test_ctrl_c_in_any_call_is_raised_as_itself_and_leaves_the_path_whole(route, path):
    def prepare():
        path.write_bytes(b"old")

    for _, raised in each_failure(prepare, lambda: torchward.save(STATE, path), KeyboardInterrupt()):
        assert isinstance(raised, KeyboardInterrupt)
        assert path.read_bytes() in (b"old", by_torch(STATE))


@linux
@both
def test_path_is_whole_after_a_power_loss_at_any_point(save, route, path):
    outcomes = power_losses(path.parent, lambda: save(STATE, path))
    assert {tree[path.name] for _, tree in outcomes} == {b"old", by_torch(STATE)}
    assert [tree for finished, tree in outcomes if finished] == [{path.name: by_torch(STATE)}]


@both
def test_unpicklable_object_leaves_the_old_file(save, route, path):
    with pytest.raises(TypeError, match="cannot pickle"):
        save([STATE, threading.Lock()], path)
    assert path.read_bytes() == b"old"


@both
@pytest.mark.parametrize(("name", "code"), [("gone/a.pt", errno.ENOENT), (".", errno.EISDIR), ("", errno.ENOENT)])
def test_path_that_cannot_be_a_file_gets_its_errno(save, name, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(torchward.SaveError) as caught:
        save(STATE, name)
    assert (caught.value.errno, caught.value.filename) == (code, name)


FILL = """
import os, resource, signal, torch, torchward
def attempt(save, megabytes, **options):
    try:
        future = save(torch.ones(megabytes << 18), "model.pt", **options)
        future and future.result()
    except torchward.SaveError as error:
        print(error.errno, error.findings[0].cause, torchward.load("model.pt"), os.listdir())
torchward.save("old", "model.pt")
for limit, megabytes in ((resource.RLIM_INFINITY, 30), (9 << 20, 10)):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    attempt(torchward.save, megabytes)
    attempt(torchward.save_async, megabytes)
    attempt(torchward.save, megabytes, _use_new_zipfile_serialization=False)
"""


def test_old_checkpoint_survives_a_full_disk_and_a_size_limit(mounts, tmp_path):
    mounts.tmpfs(tmp_path, "size=20m")
    result = mounts.run(sys.executable, "-c", FILL, cwd=tmp_path)
    assert result.stdout.splitlines() == [
        *[f"{errno.ENOSPC} disk-full old ['model.pt']"] * 3,
        *[f"{errno.EFBIG} file-too-large old ['model.pt']"] * 3,
    ], result.stderr


def test_tensors_mapped_from_a_file_can_be_saved_over_it(path):
    torchward.save(STATE, path)
    mapped = torchward.load(path, mmap=True)
    torchward.save({"first": noise(100), **mapped}, path)
    assert torch.equal(mapped["weight"], STATE["weight"])
    assert torch.equal(torch.load(path)["weight"], STATE["weight"])


def test_checksums_hold_while_another_thread_trains(path):
    weight, done = torch.zeros(4 << 20), threading.Event()

    def train():
        while not done.is_set():
            weight.add_(1)

    (trainer := threading.Thread(target=train)).start()
    try:
        torchward.save(weight, path)
    finally:
        done.set()
        trainer.join()
    assert torchward.load(path).shape == weight.shape


def test_file_object_gets_torchs_bytes_where_it_stands(route, path):
    with open(path, "ab") as file:
        torchward.save(STATE, file)
        assert path.read_bytes() == b"old" + by_torch(STATE)
    with gzip.open(path, "wb") as file:
        torchward.save(STATE, file)
    assert gzip.decompress(path.read_bytes()) == by_torch(STATE)


def test_unbuffered_file_that_takes_a_little_at_a_time_loses_nothing(route):
    class Sipping(io.RawIOBase):
        taken = b""

        def write(self, data):
            self.taken += bytes(data[:1000])
            return len(data[:1000])

    torchward.save(STATE, file := Sipping())
    assert file.taken == by_torch(STATE)


@linux
def test_file_object_on_a_full_disk_gets_the_errno(route):
    with open("/dev/full", "wb", buffering=0) as file, pytest.raises(torchward.SaveError) as caught:
        torchward.save(STATE, file)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, "/dev/full")


def test_arguments_in_the_wrong_order_get_one_clear_line():
    for save in (torchward.save, torchward.save_async):
        with pytest.raises(TypeError, match=r"a path.*not dict"):
            save("model.pt", STATE)


@both
def test_url_is_saved_and_loaded(save, route, s3):
    save(STATE, f"{s3.url}/archive.pt")
    assert s3.get("archive.pt") == by_torch(STATE)
    assert by_torch(torchward.load(f"{s3.url}/archive.pt")) == by_torch(STATE)


@both
def test_run_is_told_of_each_save(save, route, path, monkeypatch):
    events = []
    monkeypatch.setattr(channel, "send", events.append)
    monkeypatch.chdir(path.parent)
    save(STATE, path.name)
    with pytest.raises(torchward.SaveError):
        save(STATE, "gone/a.pt")
    assert [event.name for event in events] == ["save-started", "save-finished", "save-started", "save-failed"]
    assert (events[1].path, events[1].bytes) == (str(path), path.stat().st_size)
    assert events[3].finding.cause == "missing-directory"


def test_guard_is_passed_by(tmp_path):
    script = """
import pickle, torch, torchward
from torchward.record import channel
torchward.protect()
channel.send = lambda event: print(event.name)
torchward.save(1, "a.pt")
torchward.save(2, "b.pt", _use_new_zipfile_serialization=False)
print(torchward.load("a.pt"), torchward.load("b.pt"))
"""
    result = run(sys.executable, "-c", script, cwd=tmp_path)
    assert result.stdout.split() == ["save-started", "save-finished"] * 2 + ["load-finished"] * 2 + ["1", "2"], (
        result.stderr
    )
