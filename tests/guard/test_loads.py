import gzip
import inspect
import io
import mmap
import os
import pickle
import signal
import sys
import tarfile
import tempfile
import warnings
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
import torch
from torch import load as load_imported_early

from tests.guard.jobs import Listener, forked, printed, protect
from tests.support.processes import torchward

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
STATE = {"bias": torch.arange(9.0) + 0.5, "weight": torch.arange(100_000.0), "empty": torch.ones(0), "step": 3}


class Custom:
    pass


class Inverted:
    """A proxy that decrypts. Its `raw` and `fileno` lead to other bytes than `read` gives."""

    def __init__(self, file):
        self._file = file

    def __getattr__(self, name):
        return getattr(self._file, name)

    def read(self, size=-1):
        return invert(self._file.read(size))

    def readinto(self, buffer):
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Minimal:
    """All that torch needs of a file. Like `mmap.mmap`, its `seek` returns nothing."""

    def __init__(self, data):
        self._file = io.BytesIO(data)
        self.read, self.readline, self.tell = self._file.read, self._file.readline, self._file.tell

    def seek(self, *position):
        self._file.seek(*position)


def invert(data):
    return data.translate(bytes(range(255, -1, -1)))


def saved(obj, **options):
    torch.save(obj, file := io.BytesIO(), **options)
    return file.getvalue()


def flipped(data, tensor=STATE["weight"]):
    at = data.index(tensor[-8:].numpy().tobytes())
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def rezipped(data, method=zipfile.ZIP_STORED, extra=()):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file := io.BytesIO(), "w", method) as new:
        for name, contents in [*((name, old.read(name)) for name in reversed(old.namelist())), *extra]:
            new.writestr(name, contents)
    return file.getvalue()


def scripted():
    torch.manual_seed(0)
    torch.jit.save(module := torch.jit.trace(torch.nn.Linear(9, 9), torch.ones(9)), file := io.BytesIO())
    return file.getvalue(), module.bias.detach()


def sources(data, stack):
    """Yield `data` in each form that `torch.load` takes, with a name for the form."""

    def opened(contents, opener=open, *arguments, at=0):
        Path("a.pt").write_bytes(contents)
        file = stack.enter_context(opener("a.pt", *arguments or ["rb"]))
        if at:
            file.seek(at)
        return file

    Path("a.pt").write_bytes(data)
    yield from {"str": "a.pt", "path": Path("a.pt"), "BytesIO": io.BytesIO(data), "minimal": Minimal(data)}.items()
    yield "file", opened(data)
    yield "unbuffered", opened(data, open, "rb", 0)
    yield "offset", opened(b"before" + data, at=6)
    yield "gzip", opened(gzip.compress(data, 0), gzip.open)
    yield "proxy", Inverted(opened(invert(data)))
    yield "mmap.mmap", stack.enter_context(mmap.mmap(opened(data).fileno(), 0, access=mmap.ACCESS_READ))
    for name, file in {"unflushed": tempfile.TemporaryFile(), "BytesIO offset": io.BytesIO()}.items():  # noqa: SIM115
        stack.enter_context(file).write(b"before" + data)
        file.seek(6)
        yield name, file
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        (member := tarfile.TarInfo("a.pt")).size = len(data)
        tar.addfile(member, io.BytesIO(data))
    yield "tar", opened(archive.getvalue(), tarfile.open, "r").extractfile("a.pt")
    with suppress(ImportError):
        from fsspec.implementations.local import LocalFileSystem

        yield "fsspec", opened(data, LocalFileSystem().open)


def outcome(source, **options):
    """Return all that a script can see of a load: the result or the error, the warnings and the file's position."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            loaded = torch.load(source, **options)
        except Exception as error:
            result = type(error), str(error)
        else:
            loaded = loaded.state_dict() if isinstance(loaded, torch.nn.Module) else loaded
            result = saved(loaded), source.tell() if hasattr(source, "tell") else None
    return result, [(warning.category, str(warning.message), warning.filename, warning.lineno) for warning in caught]


def assert_unchanged_by_the_guard(observe):
    torch.load(io.BytesIO(saved(STATE)), weights_only=True)  # torch 2.1 warns on its first such load only.
    expected, run = observe(), Listener()
    protect()
    actual = observe()
    changed = [key for key in expected if actual[key] != expected[key]]
    assert not changed, (changed, str(expected[changed[0]])[-400:], str(actual[changed[0]])[-400:])
    assert run.events("notice") == run.events("finding") == []


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.filterwarnings("ignore")
@forked
def test_healthy_file_loads_as_in_plain_torch_from_every_kind_of_source():
    data = saved(STATE)
    files = {
        "zip": data,
        "large": saved([torch.arange(3e6), STATE]),
        "many": saved([torch.ones(n) for n in range(120)]),
        "no tensors": saved("text"),
        "legacy": saved(3, _use_new_zipfile_serialization=False),
        "torchscript": scripted()[0],
        "rezipped": rezipped(data, extra=[("archive/data/", b""), ("archive/notes.txt", b"text")]),
        "deflated": rezipped(data, zipfile.ZIP_DEFLATED),
        "duplicate": rezipped(data, extra=[("archive/data/0", bytes(36))]),
        "padded": data + bytes(5000),
        "saved twice": data + data,
    }
    with suppress(AttributeError):  # Added in torch 2.6.
        torch.serialization.set_crc32_options(False)
        files["no checksums"] = flipped(saved(STATE))
        torch.serialization.set_crc32_options(True)

    def observe():
        with ExitStack() as stack:
            return {
                (kind, form): outcome(source, weights_only=False)
                for kind, contents in files.items()
                for form, source in sources(contents, stack)
            }

    assert_unchanged_by_the_guard(observe)


@forked
def test_file_that_holds_two_different_saves_loads_or_fails_as_in_plain_torch():
    pairs = [saved(STATE) + saved(second) for second in (STATE | {"bias": torch.ones(900)}, torch.ones(1))]
    expected = [outcome(io.BytesIO(data)) for data in pairs]
    protect()
    assert [outcome(io.BytesIO(data)) for data in pairs] == expected


@pytest.mark.filterwarnings("ignore")
@forked
def test_arguments_and_environment_variables_act_as_in_plain_torch(monkeypatch):
    for name, data in {"state.pt": saved(STATE), "custom.pt": saved(Custom()), "script.pt": scripted()[0]}.items():
        Path(name).write_bytes(data)
    with suppress(ImportError):
        from safetensors.torch import save_file

        if torch.__version__ >= "2.13":
            save_file({"bias": STATE["bias"]}, "state.safetensors")
    choices = [{}, {"weights_only": True}, {"weights_only": False}, {"pickle_module": pickle}, {"encoding": "latin1"}]
    choices += [{"mmap": True}, {"unknown": 1, "weights_only": False}]
    choices += [{"map_location": where} for where in ("meta", {"cpu": "cpu"}, "nowhere", lambda storage, tag: None)]

    def observe():
        seen = {"signature": inspect.signature(torch.load), "pickled": pickle.dumps(torch.load), "id": id(torch.load)}
        for variable in ("NEITHER", "TORCH_FORCE_WEIGHTS_ONLY_LOAD", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"):
            with monkeypatch.context() as patch:
                patch.setenv(variable, "1")
                for name in [*os.listdir(), "missing.pt", "."]:
                    seen |= {(variable, name, i): outcome(name, **options) for i, options in enumerate(choices)}
        with torch.device("meta"):
            seen["default device"] = outcome("state.pt")
        reader, writer = os.pipe()
        with open(reader, "rb") as pipe, open(writer, "wb"):
            seen["pipe"], seen["pipe by name"] = outcome(pipe), outcome(f"/dev/fd/{reader}")
        with torch.serialization._open_zipfile_reader("state.pt") as archive:
            seen["private API"] = saved(torch.serialization._load(archive, None, pickle))
        return seen

    assert_unchanged_by_the_guard(observe)


@forked
def test_flipped_bit_is_refused_from_every_kind_of_source():
    protect()
    for name in ("bias", "weight"):
        with ExitStack() as stack:
            for form, source in sources(flipped(saved(STATE), STATE[name]), stack):
                if torch.__version__ < "2.2" and form in ("offset", "BytesIO offset", "unflushed"):
                    continue  # That torch cannot load from an offset at all.
                with pytest.raises(RuntimeError, match=f"1 tensor affected: {name}") as caught:
                    load_imported_early(source)
                assert caught.type is RuntimeError, form


@forked
def test_error_names_the_ways_out_and_is_reported_once():
    Path("a.pt").write_bytes(flipped(flipped(saved(STATE)), STATE["bias"]))
    Path("earlier.pt").write_bytes(saved(STATE))
    run = Listener()
    protect()
    with pytest.raises(RuntimeError) as caught:
        torch.load("a.pt")
    for text in ("bias, weight", "torchward latest", "torchward repair a.pt", "--without verify"):
        assert text in str(caught.value)
    assert printed(caught.value).count("torchward: ") == 1
    assert [event["finding"]["cause"] for event in run.events("finding")] == ["checkpoint-corrupt"]


@pytest.mark.filterwarnings("ignore")
@forked
def test_flipped_bit_in_torchscript_or_in_the_pickle_is_refused():
    protect()
    for data in (flipped(*scripted()), saved(STATE).replace(b"step", b"stop")):
        with pytest.raises(RuntimeError, match="fails its checksum"):
            torch.load(io.BytesIO(data), weights_only=False)


@forked
def test_without_verify_a_file_that_was_edited_in_place_loads():
    protect(without={"verify"})
    assert not torch.equal(torch.load(io.BytesIO(flipped(saved(STATE))))["weight"], STATE["weight"])


@forked
def test_mapped_load_reads_no_tensor():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    Path("a.pt").write_bytes(saved(tensor := torch.arange(4e6)))
    protect()
    torch.load("a.pt", mmap=True)
    before = bytes_read()
    loaded = torch.load("a.pt", mmap=True)
    assert bytes_read() - before < 1 << 20
    assert torch.equal(loaded, tensor)


@pytest.mark.parametrize("damage", [flipped, lambda data: data[:200_000]], ids=["flipped", "cut"])
@forked
def test_damaged_file_survives_a_script_that_starts_afresh(damage, tmp_path):
    Path("ckpt").mkdir()
    Path("ckpt/a.pt").write_bytes(data := damage(saved(STATE)))
    protect()
    with pytest.raises(RuntimeError):
        torch.load("ckpt/a.pt")
    for step in range(2):
        torch.save(step, "ckpt/a.pt")
    assert torch.load("ckpt/a.pt") == 1
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()].count(data) == 1


@forked
def test_bad_read_of_a_healthy_file_is_not_blamed_on_the_file(monkeypatch):
    Path("a.pt").write_bytes(saved(STATE))
    read, slips, run = os.preadv, iter([1]), Listener()
    monkeypatch.setattr(os, "preadv", lambda fd, buffers, offset: read(fd, buffers, offset + next(slips, 0)))
    protect()
    with pytest.raises(RuntimeError, match="on one reading"):
        torch.load("a.pt")
    assert run.events("finding") == []


@forked
def test_fault_in_the_guard_leaves_the_load_to_torch(monkeypatch):
    Path("a.pt").write_bytes(saved(STATE))
    monkeypatch.setattr(os, "preadv", None)
    run = Listener()
    protect()
    assert torch.equal(torch.load("a.pt")["weight"], STATE["weight"])
    assert "without protection" in run.events("notice")[0]["text"]


@forked
def test_error_from_a_signal_handler_or_from_map_location_passes_through_once(monkeypatch):
    def time_out(*arguments):
        calls.append(1)
        raise TimeoutError

    Path("a.pt").write_bytes(saved(STATE))
    calls = []
    protect()
    signal.signal(signal.SIGUSR1, time_out)
    with pytest.raises(TimeoutError):
        torch.load("a.pt", time_out)
    monkeypatch.setattr(os, "preadv", lambda *arguments: signal.raise_signal(signal.SIGUSR1))
    with pytest.raises(TimeoutError):
        torch.load("a.pt")
    assert len(calls) == 2


@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs dcp.save with a checkpoint_id")
@pytest.mark.filterwarnings("ignore")
@forked
def test_distributed_checkpoint_loads_and_its_shards_are_verified():
    import torch.distributed.checkpoint as dcp

    state = {name: STATE[name] for name in ("bias", "weight")}
    dcp.save(state, checkpoint_id="ckpt", no_dist=True)
    protect()
    dcp.load(loaded := {name: torch.zeros_like(state[name]) for name in state}, checkpoint_id="ckpt", no_dist=True)
    torch.testing.assert_close(loaded, state)
    (shard,) = Path("ckpt").glob("*.distcp")
    shard.write_bytes(flipped(shard.read_bytes()))
    with pytest.raises(dcp.CheckpointException, match="fails its checksum"):
        dcp.load(loaded, checkpoint_id="ckpt", no_dist=True)


@pytest.mark.skipif(torch.__version__ < "2.2", reason="plain torch cannot compile a function that loads")
def test_run_stops_a_compiled_job_at_the_damaged_file_and_names_it():
    Path("good.pt").write_bytes(saved(STATE))
    Path("bad.pt").write_bytes(flipped(saved(STATE)))
    script = """
import warnings
from torch import compile, load, ones
step = compile(lambda x, path: (x * 2) + load(path)["bias"], backend="eager")
with warnings.catch_warnings(record=True) as caught:
    print(step(ones(9), "good.pt").sum().item(), [warning for warning in caught if "torchward" in warning.filename])
step(ones(9), "bad.pt")
"""
    job = torchward("run", "--", sys.executable, "-c", script)
    assert (job.returncode, job.stdout) == (1, "58.5 []\n"), job.stderr
    assert "checkpoint-corrupt (certain)  bad.pt fails its checksum" in job.stderr


@forked
def test_run_is_told_when_a_script_falls_back_to_a_good_file():
    Path("good.pt").write_bytes(data := saved(STATE))
    Path("cut.pt").write_bytes(data[:200_000])
    run = Listener()
    protect()
    torch.load("good.pt")
    with pytest.raises(RuntimeError):
        torch.load("cut.pt")
    assert run.events("load-recovered") == []
    for _ in range(2):
        torch.load("good.pt")
    assert len(run.events("load-recovered")) == 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:200_000], "checkpoint-truncated"),
        (lambda data: data[:20_000], "checkpoint-truncated"),
        (lambda data: b"", "checkpoint-truncated"),
        (lambda data: LFS_POINTER, "git-lfs-pointer"),
    ],
)
@forked
def test_a_failed_load_keeps_its_type_and_gains_the_files_diagnosis(tmp_path, damage, cause):
    torch.save(torch.ones(100_000), path := tmp_path / "a.pt")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Exception) as stock:
        torch.load(path)
    run = Listener()
    protect()
    with pytest.raises(stock.type) as by_path:
        torch.load(path)
    with path.open("rb") as file, pytest.raises(stock.type):
        torch.load(file)
    findings = [event["finding"] for event in run.events("finding")]
    assert [finding["cause"] for finding in findings] == [cause, cause]
    assert f"torchward: {findings[0]['summary']}" in printed(by_path.value)


@forked
def test_a_file_is_not_read_again_after_a_load_that_works_or_that_weights_only_refuses(tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr("torchward.formats.verify", checked.append)
    torch.save(Custom(), tmp_path / "a.pt")
    protect()
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "a.pt", weights_only=True)
    assert (type(torch.load(tmp_path / "a.pt", weights_only=False)), checked) == (Custom, [])


@forked
def test_a_sound_file_is_not_blamed_for_a_failed_load(tmp_path):
    torch.save(torch.ones(1), tmp_path / "a.pt")
    with gzip.open(tmp_path / "a.gz", "wb") as file:
        torch.save(torch.ones(1), file)
    protect()
    for source in (tmp_path / "a.pt", gzip.open(tmp_path / "a.gz")):  # noqa: SIM115
        with pytest.raises((RuntimeError, AssertionError)) as caught:  # The second is torch 2.1's.
            torch.load(source, map_location="nowhere")
        assert "torchward: " not in printed(caught.value)
