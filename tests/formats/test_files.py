import argparse
import collections
import gzip
import io
import os
import pickle
import re
import sys
import zipfile
import zlib

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torchward
from tests.formats import samples
from tests.formats.samples import causes_of, flipped, span_of, verdict_on, zip_bytes
from tests.support.processes import run
from torchward import formats
from torchward.findings import as_text
from torchward.formats.files.loading_advice import refused_globals
from torchward.formats.pickle.objects import Global
from torchward.formats.zip import crc

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 1400000000\n"


def text_of(result):
    return "\n".join(map(as_text, result.findings))


@given(st.binary(), st.binary())
def test_crcs_combine_without_zlib_ng(first, second):
    assert crc._combine(zlib.crc32(first), zlib.crc32(second), len(second)) == zlib.crc32(first + second)


def test_a_flipped_bit_in_a_large_file_is_found_by_any_thread(tmp_path):
    path = tmp_path / "model.pt"
    whole = zip_bytes({"model": {"small": torch.ones(3), "fc.weight": torch.rand(9 << 20), "mid": torch.rand(1 << 16)}})
    path.write_bytes(whole)
    seen = []
    assert torchward.check(path, lambda done, total: seen.append((done, total)))[0].verdict == "ok"
    assert seen == sorted(seen)
    assert seen[-1] == (len(whole), len(whole))
    for offset in (0, 16 << 20, -1):
        path.write_bytes(flipped(whole, span_of(whole, "data/1")[offset]))
        assert formats.verify(path).damaged_tensors == ("model.fc.weight",)


def test_a_cut_says_at_which_byte_of_how_many():
    whole = zip_bytes(samples.training_state(100))
    result = verdict_on(whole[:50_000])
    expected = re.fullmatch(r"is cut short at byte 50,000 of about ([\d,]+)", result.summary)[1]
    assert int(expected.replace(",", "")) == pytest.approx(len(whole), rel=0.02)
    assert "optim.state.0.exp_avg" in result.damaged_tensors
    assert "model.fc.weight" not in result.damaged_tensors
    for data in (samples.legacy_bytes({"w": torch.ones(999)}), samples.safetensors_bytes({"w": torch.ones(999)})):
        assert verdict_on(data[:2000]).summary == f"is cut short at byte 2,000 of {len(data):,}"


def test_the_valid_zip_of_a_failed_pickling_is_incomplete(tmp_path):
    with pytest.raises((AttributeError, pickle.PicklingError)):
        torch.save({"f": lambda: 0}, tmp_path / "model.pt")
    assert zipfile.is_zipfile(tmp_path / "model.pt")
    result = formats.verify(tmp_path / "model.pt")
    assert causes_of(result) == ["checkpoint-incomplete"]
    assert "data.pkl" in result.summary


def test_the_valid_zip_of_an_interrupted_save_names_the_missing_tensors():
    records = samples.records_of(zip_bytes(samples.small_model().state_dict()))
    del records["archive/data/3"]
    records["archive/data/0"] = records["archive/data/0"][:-4]
    result = verdict_on(samples.zip_of(records))
    assert (causes_of(result), result.damaged_tensors) == (["checkpoint-incomplete"], ("fc.weight", "head.bias"))


def test_a_file_saved_without_checksums_is_unverifiable_not_damaged(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        data = zip_bytes(samples.training_state())
    finally:
        torch.serialization.set_crc32_options(True)
    with torch.serialization.skip_data():
        torch.save(samples.small_model().state_dict(), tmp_path / "skipped.pt")
    for result in (verdict_on(data), formats.verify(tmp_path / "skipped.pt")):
        assert (result.verdict, result.verified) == ("ok", "structure")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("protocol", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("to_bytes", [zip_bytes, samples.legacy_bytes])
def test_unusual_contents_raise_no_false_alarm(to_bytes, protocol):
    cycle = []
    cycle.append((cycle,))
    obj = {
        "module": samples.small_model(),
        "sparse": torch.eye(3).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(3), 0.1, 0, torch.qint8),
        "meta": torch.empty(9, device="meta"),
        "storage": torch.ones(5).untyped_storage(),
        "numpy": numpy.arange(100_000),
        "losses": [0.5] * 5000,
        "others": [{1, 2}, frozenset("a"), b"\xff", bytearray(3), 10**700, 1j, "\ud800", cycle, range(3)],
    }
    assert verdict_on(to_bytes(obj, pickle_protocol=protocol)).verdict == "ok"


def test_a_checkpoint_that_was_zipped_again_is_ok_and_still_verified():
    data = samples.zip_of(samples.records_of(zip_bytes({"w": torch.arange(1e6)})), zipfile.ZIP_DEFLATED)
    assert verdict_on(data).verdict == "ok"
    assert verdict_on(flipped(data, span_of(data, "data/0")[99])).damaged_tensors == ("w",)


def test_more_than_65535_records_are_read():
    count = 66_000
    whole = zip_bytes([*(torch.UntypedStorage(0) for _ in range(count - 1)), torch.UntypedStorage(list(b"the last"))])
    assert verdict_on(flipped(whole, whole.index(b"the last"))).damaged_tensors == (str(count - 1),)


def test_offsets_past_4_gib_are_read(tmp_path):
    """The file is sparse: torch only seeks over the storages."""
    path = tmp_path / "huge.pt"
    with torch._subclasses.FakeTensorMode():
        obj = {"huge": torch.empty((1 << 30) + 1), "after": torch.empty(3)}
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(obj, path)
    assert formats.verify(path).verdict == "ok"
    os.truncate(path, 1 << 31)
    assert formats.verify(path).damaged_tensors == ("huge", "after")


def test_a_whole_module_s_tensors_are_named_as_in_its_state_dict():
    whole = zip_bytes(samples.small_model())
    assert verdict_on(flipped(whole, span_of(whole, "data/2")[0])).damaged_tensors == ("head.weight",)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_told_from_a_broken_file(tmp_path):
    path = tmp_path / "model.pt"
    torch.jit.script(samples.small_model()).save(path)
    result, whole = formats.verify(path), path.read_bytes()
    assert (result.format, result.verdict, result.load_with) == ("torchscript", "ok", "torch.jit.load")
    assert verdict_on(flipped(whole, span_of(whole, "data/0")[0])).damaged_tensors == ("fc.weight",)
    code = next(name.partition("/")[2] for name in samples.records_of(whole) if name.endswith(".py"))
    assert causes_of(verdict_on(flipped(whole, span_of(whole, code)[9]))) == ["checkpoint-corrupt"]
    assert all(verdict_on(whole[:length]).verdict == "damaged" for length in range(0, len(whole), 41))


def test_an_exported_program_is_verified(tmp_path):
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(samples.small_model(), (torch.ones(3),)), path)
    result, whole = formats.verify(path), path.read_bytes()
    assert (result.verdict, result.load_with) == ("ok", "torch.export.load")
    assert verdict_on(flipped(whole, span_of(whole, "data/weights/weight_0")[0])).verdict == "damaged"
    records = samples.records_of(whole)
    del records["model/data/weights/weight_1"]
    assert causes_of(verdict_on(samples.zip_of(records))) == ["checkpoint-incomplete"]


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize(
    ("data", "verdict", "cause", "words"),
    [
        (b"", "damaged", "checkpoint-truncated", "empty"),
        (bytes(100_000), "damaged", "checkpoint-corrupt", "only zeros"),
        (LFS_POINTER, "foreign", "git-lfs-pointer", "1.4 GB"),
        (LFS_POINTER.replace(b"\n", b"\r\n"), "foreign", "git-lfs-pointer", "git -C . lfs pull"),
        (b"\n<!DOCTYPE html><title>Virus scan\x1b</title>", "foreign", "not-a-checkpoint", "Virus scan\\x1b"),
        ("<html>Sign in</html>".encode("utf-16"), "foreign", "not-a-checkpoint", "web page"),
        (b'{"error":"Repository not found"}', "foreign", "not-a-checkpoint", "Repository not found"),
        (b"Entry not found", "foreign", "not-a-checkpoint", "Entry not found"),
    ],
    ids=range(8),
)
def test_a_file_that_is_no_checkpoint_is_identified(name, data, verdict, cause, words):
    result = verdict_on(data, name)
    assert (result.verdict, causes_of(result)) == (verdict, [cause])
    assert words in text_of(result)


@pytest.mark.parametrize(
    "data",
    [
        pickle.dumps({"step": 1}, protocol=0),
        pickle.dumps({"step": 1}) + b"raw bytes",
        gzip.compress(zip_bytes(1)),
        samples.zip_of({"weights/a.npy": b"x" * 200}),
        b"import _distutils_hack  # error\n",
        b"/opt/project/src\n",
        bytes(range(256)),
    ],
    ids=range(7),
)
def test_another_format_is_unknown_not_damaged(data):
    assert verdict_on(data, "model.pth").verdict == "unknown"


def test_a_file_object_is_read_from_its_position_and_through_its_wrapper(tmp_path):
    with gzip.open(tmp_path / "both.gz", "wb") as file:
        file.write(b"prefix" + zip_bytes(torch.rand(1 << 16)))
    with gzip.open(tmp_path / "both.gz") as file:
        file.seek(6)
        assert (formats.verify_file(file, "both").verdict, file.tell()) == ("ok", 6)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "model.pt")
    os.mkfifo(tmp_path / "control")
    assert [result.verdict for result in formats.check(tmp_path)] == ["unknown"]


def test_cuda_tensors_get_map_location():
    records = samples.records_of(zip_bytes(torch.ones(1)))
    records["archive/data.pkl"] = records["archive/data.pkl"].replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:1")
    result = verdict_on(samples.zip_of(records))
    assert (result.verdict, causes_of(result)) == ("ok", ["device-unavailable"])
    assert torch.equal(torch.load(io.BytesIO(samples.zip_of(records)), map_location="cpu"), torch.ones(1))
    assert 'map_location="cpu"' in text_of(result)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("obj", "protocol"),
    [
        (argparse.Namespace(lr=1), 2),
        (numpy.float32(1), 2),
        (collections.defaultdict(list), 2),
        ([{1}, b"x", bytearray(1), 1j, collections.Counter("a"), torch.Size([1]), torch.float16, 2**70], 2),
        (torch.eye(2).to_sparse(), 2),
        (b"x", 3),
        (torch.ones(1), 3),
        (torch.ones(1), 4),
    ],
    ids=range(8),
)
def test_weights_only_is_predicted_as_torch_decides_it(obj, protocol):
    data = zip_bytes(obj, pickle_protocol=protocol)
    try:
        torch.load(io.BytesIO(data), weights_only=True)
    except pickle.UnpicklingError:
        expected = ["weights-only-blocked"]
    else:
        expected = []
    result = verdict_on(data)
    assert (result.verdict, causes_of(result)) == ("ok", expected)
    if protocol == 2:
        assert all(
            name in text_of(result) for name in torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        )


def test_all_that_torch_allows_is_known_to_be_allowed():
    allowed = torch._weights_only_unpickler._get_allowed_globals()
    assert refused_globals(frozenset(Global(*name.rsplit(".", 1)) for name in allowed)) == []


def test_a_pickle_s_code_is_named_and_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    result = verdict_on(zip_bytes(Payload()))
    assert "posix.mkdir" in text_of(result)
    assert "weights_only=False" not in text_of(result)
    assert not (tmp_path / "ran").exists()


def test_a_misleading_suffix_gets_the_right_function():
    assert verdict_on(samples.safetensors_bytes({"w": torch.ones(1)})).load_with == "safetensors.torch.load_file"
    assert causes_of(verdict_on(zip_bytes(1), "model.safetensors")) == ["wrong-loader"]


def test_checking_imports_no_torch_and_needs_no_zlib_ng(tmp_path):
    torch.save(torch.rand(5 << 20), tmp_path / "model_1.pt")
    code = (
        "import sys; sys.modules['torch'] = sys.modules['zlib_ng'] = None\n"
        "import torchward, torchward.formats.repair.copy; print(torchward.latest(sys.argv[1]))"
    )
    assert run(sys.executable, "-c", code, tmp_path).stdout == f"{tmp_path / 'model_1.pt'}\n"


def test_an_empty_record_with_an_unknown_method_is_damaged():
    data = zip_bytes({"empty": torch.empty(0)})
    method = data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/0")) + 10
    data = flipped(data, method)
    with pytest.raises(RuntimeError, match="unsupported method"):
        torch.load(io.BytesIO(data))
    assert verdict_on(data).verdict == "damaged"


def test_a_wrong_length_of_a_storage_s_key_is_seen_without_checksums():
    records = samples.records_of(zip_bytes([torch.ones(1), torch.ones(1)]))
    pickled = records["archive/data.pkl"]
    records["archive/data.pkl"] = flipped(pickled, pickled.index(b"X\1\0\0\0" + b"1") + 1, 1)
    assert verdict_on(samples.zip_of(records)).verdict == "damaged"
