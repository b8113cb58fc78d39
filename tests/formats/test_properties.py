"""Every cut and flipped bit is found, and whatever repair keeps is exact."""

import io
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from torch.utils.serialization import config

from tests.formats import samples
from tests.formats.samples import causes_of, flipped, leaves, span_of, verdict_on
from torchward import formats
from torchward.formats.repair.copy import repair

FORMATS = {
    "torch-zip": (samples.checkpoints(), samples.zip_bytes, "model.pt"),
    "torch-legacy": (samples.checkpoints(samples.LEGACY_DTYPES), samples.legacy_bytes, "model.pt"),
    "safetensors": (samples.flat_checkpoints(), samples.safetensors_bytes, "model.safetensors"),
}
UNSHRUNK = settings(phases=[Phase.generate])  # Shrinking a checkpoint takes minutes.
# Not bounded by the file's length: the legacy format holds memory addresses, so that varies for the same draws.
PLACES = st.integers(0, 1 << 20)
each_format = pytest.mark.parametrize("format", FORMATS)


def repaired(data, name):
    """The outcome, and the leaves of the copy, which must be the same however torch loads it."""
    with tempfile.TemporaryDirectory() as folder:
        path, output = Path(folder, name), Path(folder, f"out-{name}")
        path.write_bytes(data)
        outcome = repair(str(path), str(output), partial=True)
        assert path.read_bytes() == data
        if outcome.refusal:
            assert not output.exists()
            return outcome, None
        copy = formats.verify(output)
        assert (copy.verdict, copy.damaged_tensors) == (
            "partial" if outcome.lost_tensors else "ok",
            outcome.lost_tensors,
        )
        if name.endswith(".safetensors"):
            return outcome, leaves(safetensors.torch.load_file(output))
        kept = leaves(torch.load(output))
        if outcome.result.verdict != "ok":
            with config.patch({"load.calculate_storage_offsets": True}):
                assert leaves(torch.load(output, mmap=True)) == kept
        return outcome, kept


def assert_exact(obj, outcome, kept):
    saved, lost = leaves(obj), set(outcome.lost_tensors)
    assert lost <= saved.keys()
    assert {name: value for name, value in kept.items() if name not in lost} == {
        name: value for name, value in saved.items() if name not in lost
    }
    assert all(kept.get(name) is None for name in lost)


@each_format
@settings(UNSHRUNK, max_examples=60)
@given(st.data())
def test_a_healthy_checkpoint_is_ok(format, data):
    objects, to_bytes, name = FORMATS[format]
    result = verdict_on(to_bytes(data.draw(objects)), name)
    assert (result.verdict, result.format, result.findings) == ("ok", format, ())
    assert result.verified == ("contents" if format == "torch-zip" else "structure")


@each_format
def test_a_cut_at_every_byte_is_found(format):
    _, to_bytes, name = FORMATS[format]
    data = to_bytes(samples.small_model().state_dict())
    for length in range(len(data)):
        result = verdict_on(data[:length], name)
        assert (result.verdict, causes_of(result)) == ("damaged", ["checkpoint-truncated"]), length


@each_format
@settings(UNSHRUNK, max_examples=60)
@given(st.data())
def test_a_cut_is_found_and_what_repair_keeps_is_exact(format, data):
    objects, to_bytes, name = FORMATS[format]
    obj = data.draw(objects)
    whole = to_bytes(obj)
    length = len(whole) - 1 - data.draw(PLACES) % len(whole)
    outcome, kept = repaired(whole[:length], name)
    assert causes_of(outcome.result) == ["checkpoint-truncated"]
    if kept is not None:
        assert_exact(obj, outcome, kept)
        assert set(outcome.lost_tensors) == set(outcome.result.damaged_tensors)
    if format == "torch-zip":
        assert kept is not None or length < span_of(whole, "data.pkl").stop + 16


@settings(UNSHRUNK, max_examples=60)
@given(samples.checkpoints(), st.data())
def test_a_flipped_bit_names_just_the_tensors_on_that_storage(obj, data):
    whole = samples.zip_bytes(obj)
    storages = [name.partition("/")[2] for name, raw in samples.records_of(whole).items() if "/data/" in name and raw]
    assume(storages)
    span = span_of(whole, data.draw(st.sampled_from(storages)))
    broken = flipped(whole, data.draw(st.sampled_from(span)), data.draw(st.integers(0, 7)))
    outcome, kept = repaired(broken, "model.pt")
    result = outcome.result
    assert (result.verdict, result.verified, causes_of(result)) == ("damaged", "contents", ["checkpoint-corrupt"])
    saved, loaded = leaves(obj), leaves(torch.load(io.BytesIO(broken)))
    assert {name for name in saved if saved[name] != loaded[name]} <= set(result.damaged_tensors)
    assert outcome.lost_tensors == result.damaged_tensors
    assert_exact(obj, outcome, kept)


def test_a_zip_with_a_flipped_bit_anywhere_is_damaged_or_loads_exactly():
    obj = {"weight": torch.arange(6.0), "bias": torch.ones(6)}
    whole = samples.zip_bytes(obj)
    for offset in range(len(whole)):
        for bit in range(8) if offset > whole.index(b"PK\1\2") else [offset % 8]:
            broken = flipped(whole, offset, bit)
            verdict = verdict_on(broken).verdict
            assert verdict in ("ok", "damaged"), (offset, bit)
            if verdict == "ok":
                assert leaves(torch.load(io.BytesIO(broken))) == leaves(obj), (offset, bit)


@settings(UNSHRUNK, max_examples=150)
@given(st.data())
def test_repair_is_exact_after_a_cut_and_a_flipped_bit_anywhere(data):
    obj = {f"w{number}": torch.full([2], number + 1.0) for number in range(12)}
    whole = samples.zip_bytes(obj)
    broken = flipped(whole, data.draw(st.integers(0, len(whole) - 1)), data.draw(st.integers(0, 7)))
    outcome, kept = repaired(broken[: data.draw(st.sampled_from([len(whole), len(whole) - 900, 2500]))], "model.pt")
    if kept is not None:
        assert_exact(obj, outcome, kept)


def test_a_storage_under_a_damaged_name_is_never_passed_off_as_another():
    obj = {f"w{number}": torch.full([2], number + 1.0) for number in range(8)}
    whole = samples.zip_bytes(obj)
    for key in range(5):
        for bit in range(3):
            broken = flipped(whole, whole.index(b"/data/%d" % key) + 6, bit)
            outcome, kept = repaired(broken[: span_of(whole, "data/4").stop + 16], "model.pt")
            assert_exact(obj, outcome, kept)


@pytest.mark.parametrize("format", ["torch-zip", "torch-legacy"])
def test_a_tail_of_zeros_is_never_kept_as_numbers(format):
    obj = {f"w{number}": torch.ones(100) for number in range(6)}
    whole = FORMATS[format][1](obj)
    for length in range(len(whole) // 2, len(whole) * 2 // 3, 37):
        outcome, kept = repaired(whole[:length].ljust(len(whole), b"\0"), "model.pt")
        assert outcome.lost_tensors
        assert_exact(obj, outcome, kept)


@each_format
@settings(UNSHRUNK, max_examples=100)
@given(st.data())
def test_no_bytes_make_the_checker_raise(format, data):
    _, to_bytes, name = FORMATS[format]
    whole = bytearray(to_bytes(samples.small_model().state_dict()))
    for _ in range(data.draw(st.integers(1, 4))):
        start = data.draw(PLACES) % (len(whole) + 1)
        whole[start : start + data.draw(st.integers(0, 12))] = data.draw(st.binary(max_size=12))
    assert verdict_on(bytes(whole), name).verdict in ("ok", "damaged", "unknown")
