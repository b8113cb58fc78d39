"""Pickles, joblib, numpy and zip files, and the step that is read from a file's contents."""

import bz2
import gzip
import io
import lzma
import pickle
import zipfile
import zlib
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats import samples
from tests.formats.samples import causes_of, flipped, npy_bytes, verdict_on, zip_bytes
from torchward import formats
from torchward.formats.files import plain_pickle

ARRAYS = {
    "weights": numpy.ones((3, 4), order="F"),
    "text": numpy.array(["abc", "é"]),
    "objects": numpy.array([1, None]),
    "records": numpy.zeros(2, dtype=[("a", "f4"), ("b", "i8", (2,))]),
    "dates": numpy.array(["2020"], dtype="M8[D]"),
    "empty": numpy.empty((0, 3)),
    "step": numpy.array(12),
}
PICKLE = pickle.dumps(ARRAYS | {"step": 12})
# From `joblib.dump(ARRAYS | {"step": 12}, path)` with joblib 1.6.
JOBLIB = (Path(__file__).parent / "model.joblib").read_bytes()


def npz_bytes(save):
    buffer = io.BytesIO()
    save(buffer, **ARRAYS)
    return buffer.getvalue()


HEALTHY = {
    "a.pkl": (PICKLE, "pickle", "pickle.load"),
    "protocol2.pkl": (pickle.dumps(ARRAYS, 2), "pickle", "pickle.load"),
    "protocol5.pkl": (pickle.dumps(ARRAYS, 5), "pickle", "pickle.load"),
    "a.pkl.gz": (gzip.compress(PICKLE), "pickle", "pickle.load"),
    "joblib.pkl": (JOBLIB, "joblib", "joblib.load"),
    "zlib.joblib": (zlib.compress(JOBLIB), "joblib", "joblib.load"),
    "bz2.joblib": (bz2.compress(JOBLIB), "joblib", "joblib.load"),
    "xz.joblib": (lzma.compress(JOBLIB), "joblib", "joblib.load"),
    "a.npz": (npz_bytes(numpy.savez), "npz", "numpy.load"),
    "compressed.npz": (npz_bytes(numpy.savez_compressed), "npz", "numpy.load"),
    "ppo.zip": (samples.stable_baselines_bytes(), "zip", "BaseAlgorithm.load"),
    "files.zip": (samples.zip_of({"set/data.pkl": PICKLE, "set/notes.txt": "x"}), "zip", None),
    **{f"{name}.npy": (npy_bytes(array), "npy", "numpy.load") for name, array in ARRAYS.items()},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_file_is_ok_and_a_cut_one_is_damaged(name):
    data, format, loader = HEALTHY[name]
    result = verdict_on(data, name)
    assert (result.verdict, result.format, result.load_with, result.findings) == ("ok", format, loader, ())
    for length in [0, *range(6, len(data), 1 + len(data) // 300), len(data) - 1]:
        assert causes_of(verdict_on(data[:length], name)) == ["checkpoint-truncated"], length


@settings(max_examples=300)
@given(st.sampled_from(sorted(HEALTHY)), st.integers(0, 1 << 16), st.integers(0, 8), st.binary(max_size=8))
def test_no_bytes_make_the_checker_raise(name, place, dropped, added):
    data = bytearray(HEALTHY[name][0])
    data[place % len(data) : place % len(data) + dropped] = added
    assert verdict_on(bytes(data), name).verdict in ("ok", "damaged", "unknown")


@pytest.mark.parametrize("name", ["a.pkl.gz", "zlib.joblib", "bz2.joblib", "xz.joblib", "ppo.zip"])
def test_a_flipped_bit_is_found_where_there_is_a_checksum(name):
    data = HEALTHY[name][0]
    assert verdict_on(flipped(data, len(data) // 2), name).verdict == "damaged"


def test_a_zip_that_is_cut_at_the_end_of_a_zip_inside_it_is_damaged():
    data = samples.stable_baselines_bytes()
    assert causes_of(verdict_on(data[: data.index(b"PK\5\6") + 22], "ppo.zip")) == ["checkpoint-truncated"]


def test_a_valid_container_around_an_interrupted_save_is_not_ok(monkeypatch):
    records = samples.records_of(samples.stable_baselines_bytes())
    assert verdict_on(samples.zip_of(dict(list(records.items())[:3])), "ppo.zip").verdict == "unknown"
    assert verdict_on(samples.zip_of({"w.npy": npy_bytes(numpy.ones(9))[:-8]}), "a.npz").verdict == "damaged"
    assert verdict_on(gzip.compress(PICKLE[:-9]), "a.pkl.gz").verdict == "damaged"
    monkeypatch.setattr(plain_pickle, "MAX_INFLATED_IN_MEMORY", 1000)
    large = pickle.dumps(bytes(3 << 20))
    assert [verdict_on(gzip.compress(data), "a.pkl.gz").verdict for data in (large, large[:-9])] == ["ok", "damaged"]


@pytest.mark.parametrize(("data", "name"), [(PICKLE, "a.pkl"), (npy_bytes(numpy.ones(9)), "a.npy")], ids=["pkl", "npy"])
def test_several_objects_in_one_file_are_all_checked(data, name):
    assert [verdict_on(each, name).verdict for each in (data * 2, (data * 2)[:-9])] == ["ok", "damaged"]


def test_a_zip_that_torchward_cannot_read_is_unknown():
    encrypted = flipped(samples.zip_of({"a": "x"}), 6)
    for data in (encrypted, samples.zip_of({"a": "x"}, zipfile.ZIP_BZIP2)):
        assert verdict_on(data, "model.zip").verdict == "unknown"


def test_raw_numbers_that_start_like_a_pickle_are_not_damaged():
    data = numpy.array([896, 0, 0], dtype="<u2").tobytes() + bytes(range(256))
    assert [verdict_on(data, name).verdict for name in ("tokens.bin", "a.pkl")] == ["unknown", "damaged"]


def test_an_old_style_object_from_python_2_is_not_damaged():
    data = b"\x80\x02(cargparse\nNamespace\nq\x01oq\x02}q\x03b."
    assert vars(pickle.loads(data)) == {}
    assert verdict_on(data, "a.pkl").verdict == "unknown"


def test_a_plain_pickle_under_torch_s_suffix_gets_the_right_function():
    result = verdict_on(PICKLE, "model.pth")
    assert (result.verdict, result.load_with, causes_of(result)) == ("ok", "pickle.load", ["wrong-loader"])


@pytest.mark.parametrize(
    ("name", "data", "step", "epoch"),
    [
        ("ckpt.pt", zip_bytes({"iter_num": 40, "config": {"step": 1, "epoch": 9}}), 40, None),
        ("last.ckpt", zip_bytes({"epoch": 2, "global_step": 30}), 30, 2),
        ("last.pt", samples.legacy_bytes({"meta": {"iter": 5}, "optim": {"state": {0: {"step": 9}}}}), 5, None),
        ("model_20.pt", zip_bytes({"step": 7}), 20, None),
        ("checkpoint_3.pt", zip_bytes({"epoch": 3}), None, 3),
        ("epoch_3.pt", zip_bytes({"step": 7}), 7, 3),
        ("vit_224.pt", zip_bytes({"step": 7}), 7, None),
        ("ckpt_20260101_120000.pt", zip_bytes(torch.ones(1)), None, None),
        ("a.pkl", PICKLE, 12, None),
        ("a.joblib", JOBLIB, 12, None),
        ("a.npz", HEALTHY["a.npz"][0], 12, None),
        ("ppo.zip", HEALTHY["ppo.zip"][0], 2048, None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_step_comes_from_the_name_or_else_from_the_contents(tmp_path, name, data, step, epoch):
    (tmp_path / name).write_bytes(data)
    result = formats.verify(tmp_path / name)
    assert (result.step, result.epoch, result.size) == (step, epoch, len(data))
