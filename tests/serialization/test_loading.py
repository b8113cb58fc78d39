import errno
import gzip
import io
import os
import pickle
import threading
import zipfile

import fsspec
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils.serialization import config

import torchward
from tests.serialization.objects import by_torch, noise
from torchward.serialization import internals, verified_reader

STATE = {"model": {"bias": noise(40), "weight": noise(300_000, seed=1), "head": noise(200_000, seed=2)}, "step": 3}
HEALTHY = by_torch(STATE)
TINY = by_torch({"a": noise(40), "b": [noise(9, seed=1), "text"]})


class Custom:
    pass


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "model.pt").write_bytes(HEALTHY)
    return path


@pytest.fixture(params=["path", "mmap", "file", "offset", "buffer", "gzip", "url", "other-torch"])
def load(request, path, monkeypatch):
    """Loads the given bytes by each way in."""
    monkeypatch.setattr(verified_reader, "_BYTES_PER_TASK", 128 << 10)
    monkeypatch.setattr(verified_reader, "_BYTES_PER_THREAD", 128 << 10)
    if request.param == "other-torch":
        monkeypatch.setattr(internals, "can_hook_load", lambda: False)

    def load(data):
        path.write_bytes({"offset": b"before" + data, "gzip": gzip.compress(data, 1)}.get(request.param, data))
        if request.param in ("file", "offset", "gzip"):
            with (gzip.open if request.param == "gzip" else open)(path, "rb") as file:
                file.seek(len(b"before") if request.param == "offset" else 0)
                return torchward.load(file)
        source = {"buffer": io.BytesIO(data), "url": f"file://{path}"}.get(request.param, path)
        return torchward.load(source, mmap=request.param == "mmap")

    return load


def flipped(data, at, bit=0):
    return data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]


def inside(name):
    return HEALTHY.index(STATE["model"][name][-30:].numpy().tobytes())


def rezipped(method, change=lambda name, data: data):
    with zipfile.ZipFile(io.BytesIO(HEALTHY)) as old, zipfile.ZipFile(file := io.BytesIO(), "w", method) as new:
        for name in reversed(old.namelist()):
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    return file.getvalue()


def test_healthy_file_loads(load):
    assert by_torch(load(HEALTHY)) == HEALTHY


@pytest.mark.parametrize("name", STATE["model"])
def test_flipped_bit_is_caught_and_its_tensor_named(load, name):
    with pytest.raises(torchward.DamagedCheckpoint, match=f"model.{name}") as caught:
        load(flipped(HEALTHY, inside(name)))
    assert [finding.cause for finding in caught.value.findings] == ["checkpoint-corrupt"]


def test_every_damaged_tensor_is_named_not_only_the_first(load):
    with pytest.raises(torchward.DamagedCheckpoint, match=r"(?s)model\.bias.*model\.head"):
        load(flipped(flipped(HEALTHY, inside("bias")), inside("head")))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "checkpoint-truncated"),
        (HEALTHY[:20_000], "checkpoint-truncated"),
        (HEALTHY[:-1], "checkpoint-truncated"),
        (by_torch(STATE, _use_new_zipfile_serialization=False)[:-9], "checkpoint-truncated"),
        (bytes(5000), "checkpoint-corrupt"),
        (rezipped(0, lambda name, data: None if name.endswith("data/1") else data), "checkpoint-incomplete"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n", "git-lfs-pointer"),
        (b"<!DOCTYPE html><html><title>Sign in</title></html>", "not-a-checkpoint"),
    ],
    ids=["empty", "cut", "last-byte", "legacy", "zeros", "no-record", "lfs", "page"],
)
def test_file_that_is_no_whole_checkpoint_is_told_for_what_it_is(load, data, cause):
    with pytest.raises(torchward.DamagedCheckpoint) as caught:
        load(data)
    assert caught.value.findings[0].cause == cause
    assert "weights_only" not in str(caught.value)


@settings(max_examples=400)
@given(st.integers(0, len(TINY) - 1), st.integers(0, 7))
def test_no_flipped_bit_gives_other_values_or_another_error(at, bit):
    try:
        loaded = torchward.load(io.BytesIO(flipped(TINY, at, bit)))
    except torchward.DamagedCheckpoint:
        return
    assert by_torch(loaded) == TINY


def test_bad_read_of_a_healthy_file_is_an_io_error_not_damage(path, monkeypatch):
    read, slips = os.preadv, iter([1])
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset: read(fd, buffers, offset + next(slips, 0)))
    with pytest.raises(OSError, match="on one reading") as caught:
        torchward.load(path)
    assert caught.value.errno == errno.EIO


def test_damaged_pickle_is_never_run(path):
    torch.save([print, "a"], path)
    path.write_bytes(path.read_bytes().replace(b"print", b"input"))
    with pytest.raises(torchward.DamagedCheckpoint):
        torchward.load(path, pickle_module=object, weights_only=False, mmap=False)


def test_map_location_is_never_given_damaged_bytes(path):
    path.write_bytes(flipped(HEALTHY, inside("weight")))
    seen = []
    with pytest.raises(torchward.DamagedCheckpoint):
        torchward.load(path, lambda storage, location: seen.append(storage.nbytes()))
    assert seen == [40]


def test_record_of_another_size_than_its_tensor_is_refused(load):
    with pytest.raises(torchward.DamagedCheckpoint):
        load(rezipped(0, lambda name, data: data[:-1] if name.endswith("data/1") else data))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_archive_that_another_tool_rewrote_loads(method, path):
    path.write_bytes(rezipped(method))
    assert by_torch(torchward.load(path)) == HEALTHY


def test_file_without_checksums_loads(load):
    with config.patch("save.compute_crc32", False):
        data = by_torch(STATE)
    assert by_torch(load(data)) == HEALTHY


def test_big_endian_file_is_swapped(path):
    path.write_bytes(by_torch(numbers := torch.arange(50_000, dtype=torch.int32)))
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w") as new:
        swapped = {"archive/byteorder": b"big", "archive/data/0": numbers.numpy().astype(">i4").tobytes()}
        for name in old.namelist():
            new.writestr(name, swapped.get(name, old.read(name)))
    assert torch.equal(torchward.load(path), numbers)


def test_legacy_file_loads(path):
    torch.save(STATE, path, _use_new_zipfile_serialization=False)
    assert by_torch(torchward.load(path)) == HEALTHY


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_verified_and_loaded(path):
    torch.jit.save(torch.jit.script(layer := torch.nn.Linear(9, 9)), path)
    assert torch.equal(torchward.load(path, weights_only=False).weight, layer.weight)
    data = path.read_bytes()
    path.write_bytes(flipped(data, data.index(layer.weight.detach().numpy().tobytes())))
    with pytest.raises(torchward.DamagedCheckpoint):
        torchward.load(path, weights_only=False)


@pytest.mark.parametrize("prefix", ["", "file://"])
@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.9 loads no safetensors")
def test_safetensors_file_loads_unless_it_is_cut(prefix, tmp_path):
    safetensors.torch.save_file(STATE["model"], path := tmp_path / "model.safetensors")
    torch.testing.assert_close(torchward.load(f"{prefix}{path}"), STATE["model"])
    os.truncate(path, 1000)
    with pytest.raises(torchward.DamagedCheckpoint, match=f"{prefix}{path}"):
        torchward.load(f"{prefix}{path}")


def test_url_can_be_mapped():
    with fsspec.open(url := "memory://test_loading/model.pt", "wb") as file:
        file.write(HEALTHY)
    assert by_torch(torchward.load(url, mmap=True)) == HEALTHY


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("variable", [None, "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"])
@pytest.mark.parametrize("options", [{}, {"weights_only": True}, {"weights_only": False}, {"pickle_module": pickle}])
def test_code_is_allowed_exactly_where_torch_allows_it(variable, options, path, monkeypatch):
    def outcome(load):
        try:
            return type(load(path, **options))
        except Exception as error:
            return type(error), str(error)

    torch.save(Custom(), path)
    if variable:
        monkeypatch.setenv(variable, "1")
    assert outcome(torchward.load) == outcome(torch.load)


def test_safe_globals_are_obeyed(path):
    torch.save(Custom(), path)
    with pytest.raises(pickle.UnpicklingError, match="Custom"):
        torchward.load(path)
    with torch.serialization.safe_globals([Custom]):
        assert isinstance(torchward.load(path), Custom)


@pytest.mark.parametrize("where", ["cpu", torch.device("cpu"), {"cuda:0": "cpu"}, lambda storage, location: storage])
def test_gpu_file_is_mapped_to_the_cpu(where, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
        torch.save(STATE, path)
    assert by_torch(torchward.load(path, where)) == HEALTHY


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.9 reads them")
def test_tensors_that_are_not_wanted_are_not_read(path):
    path.write_bytes(flipped(HEALTHY, inside("weight")))
    assert torchward.load(path, "meta")["model"]["weight"].is_meta
    with FakeTensorMode():
        assert isinstance(torchward.load(path)["model"]["weight"], FakeTensor)


def test_mapping_by_default_is_verified_too(path):
    path.write_bytes(flipped(HEALTHY, inside("weight")))
    with config.patch("load.mmap", True), pytest.raises(torchward.DamagedCheckpoint):
        torchward.load(path)


def test_reading_ahead_is_bounded(path, monkeypatch):
    monkeypatch.setattr(verified_reader, "_READ_AHEAD", 500_000)
    torch.save([noise(200_000) for _ in range(9)], path)
    begun, begin, held = [], verified_reader._VerifiedReader._start_reading, []
    monkeypatch.setattr(
        verified_reader._VerifiedReader, "_start_reading", lambda *arguments: begun.append(1) or begin(*arguments)
    )
    torchward.load(path, lambda storage, location: held.append(len(begun) - len(held)))
    assert held == [3] * 7 + [2, 1]


def test_errors_that_are_not_damage_are_torchs(tmp_path):
    with pytest.raises(FileNotFoundError):
        torchward.load(tmp_path / "gone.pt")
    with pytest.raises(IsADirectoryError):
        torchward.load(tmp_path)
    with pytest.raises(AttributeError, match="seekable"):
        torchward.load(object())
    with pytest.raises(ValueError, match="must be a file path"):
        torchward.load(io.BytesIO(HEALTHY), mmap=True)


def test_named_pipe_is_refused_at_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=lambda: open(pipe, "wb").close(), daemon=True).start()
    with pytest.raises(OSError, match="seek"):
        torchward.load(pipe)
