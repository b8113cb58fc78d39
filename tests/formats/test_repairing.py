"""What the generated checkpoints of test_properties do not reach."""

import argparse
import io
import pickle

import numpy
import pytest
import safetensors.torch
import torch
from torch.utils.serialization import config

import torchward
from tests.formats import samples
from tests.formats.samples import flipped, leaves, span_of, zip_bytes
from torchward import formats
from torchward.formats.repair.copy import repair

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def mend(tmp_path):
    def mend(data, name="model.pt"):
        (tmp_path / name).write_bytes(data)
        output = tmp_path / f"out-{name}"
        return repair(str(tmp_path / name), str(output), partial=True), output

    return mend


def test_load_state_dict_names_what_was_lost(mend):
    whole = zip_bytes(samples.small_model().state_dict())
    outcome, output = mend(whole[: span_of(whole, "data/2")[3]])
    missing = samples.small_model().load_state_dict(torch.load(output), strict=False).missing_keys
    assert missing == list(outcome.lost_tensors) == ["head.weight", "head.bias"]
    assert torch.load(output)._metadata == samples.small_model().state_dict()._metadata


@pytest.mark.parametrize(
    ("to_bytes", "name"),
    [
        (zip_bytes, "model_2.pt"),
        (samples.legacy_bytes, "model_2.pt"),
        (samples.safetensors_bytes, "model_2.safetensors"),
    ],
)
def test_a_partial_copy_records_its_loss_and_latest_passes_over_it(mend, tmp_path, to_bytes, name):
    whole = to_bytes(samples.small_model(100).state_dict())
    outcome, output = mend(whole[:20_000], name)
    (folder := tmp_path / "ckpt").mkdir()
    copy = output.rename(folder / name)
    result = formats.verify(copy)
    assert (result.verdict, result.is_bad, result.damaged_tensors) == ("partial", False, outcome.lost_tensors)
    assert "lost" in result.summary
    with pytest.raises(torchward.DamagedCheckpoint):
        torchward.latest(folder)
    (older := folder / name.replace("2", "1")).write_bytes(whole)
    assert torchward.latest(folder) == str(older)
    (step := tmp_path / "step_2").mkdir()
    copy.rename(step / name)
    assert formats.verify(step).verdict == "partial"


@pytest.mark.parametrize(("to_bytes", "name"), [(zip_bytes, "a.pt"), (samples.safetensors_bytes, "a.safetensors")])
def test_a_second_repair_remembers_what_the_first_one_lost(mend, to_bytes, name):
    whole = to_bytes({key: torch.ones(10_000) for key in "abc"})
    once = mend(whole[:-20_000], name)[1].read_bytes()
    assert mend(once, name)[0].lost_tensors == ("c",)
    assert formats.verify(mend(once[:-20_000], name)[1]).damaged_tensors == ("c", "b")


def test_torchward_load_accepts_a_partial_copy(mend):
    _, output = mend(zip_bytes({key: torch.ones(10_000) for key in "ab"})[:-20_000])
    assert [list(torchward.load(output, mmap=mmap)) for mmap in (False, True)] == [["a"], ["a"]]


def test_storages_are_aligned_for_mmap(mend, monkeypatch):
    monkeypatch.setenv("TORCH_SERIALIZATION_DEBUG", "1")
    _, output = mend(zip_bytes(samples.training_state())[:-30])
    assert {tensor.data_ptr() % 64 for tensor in torch.load(output, mmap=True)["model"].values()} == {0}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("to_bytes", [zip_bytes, samples.legacy_bytes])
def test_other_objects_survive_beside_a_lost_tensor(mend, to_bytes, protocol):
    cycle = {"module": samples.small_model(), "args": argparse.Namespace(lr=0.1)}
    cycle["self"] = (cycle,)
    plain = [{1, 2}, frozenset("a"), b"\xff" * 9000, -(10**700), 1j, "\ud800", list(range(2500))]
    lost = torch.full([100_000], 7.0)
    whole = to_bytes(
        {"lost": lost, "cycle": cycle, "plain": plain, "numpy": numpy.arange(9000)}, pickle_protocol=protocol
    )
    start = whole.index(lost.numpy().tobytes())
    outcome, output = mend(flipped(whole, start if to_bytes is zip_bytes else start - 8))
    loaded = torch.load(output, weights_only=False, mmap=True)
    assert (outcome.lost_tensors, list(loaded)) == (("lost",), ["cycle", "plain", "numpy"])
    assert (loaded["plain"], loaded["numpy"].tolist(), loaded["cycle"]["args"].lr) == (plain, list(range(9000)), 0.1)
    assert loaded["cycle"]["self"][0] is loaded["cycle"]
    assert leaves(loaded["cycle"]["module"].state_dict()) == leaves(samples.small_model().state_dict())


def test_tied_weights_stay_tied(mend):
    shared = torch.ones(4)
    whole = zip_bytes({"lost": torch.ones(1), "a": shared, "b": shared[1:]})
    loaded = torch.load(mend(flipped(whole, span_of(whole, "data/0")[0]))[1])
    assert loaded["a"].untyped_storage().data_ptr() == loaded["b"].untyped_storage().data_ptr()


def test_a_tensor_of_several_storages_is_lost_whole(mend):
    layer = torch.ao.quantization.quantize_dynamic(samples.small_model()).fc
    for obj, name in (({"s": torch.eye(2).to_sparse()}, "s"), (layer.state_dict(), "_packed_params._packed_params")):
        whole = zip_bytes(obj)
        last = max(record for record in samples.records_of(whole) if "/data/" in record).partition("/")[2]
        outcome, output = mend(flipped(whole, span_of(whole, last)[0]))
        assert outcome.lost_tensors == (name,)
        assert name not in torch.load(output)


def test_a_pickle_from_python_2_is_repaired(mend):
    def entry(name, key):
        storage = b"(U\7storagectorch\nFloatStorage\nU\1" + key + b"U\3cpuK\1Ntq\1Q"
        return b"](U\1" + name + b"ctorch._utils\n_rebuild_tensor\n(" + storage + b"K\0K\1\x85K\1\x85tRe"

    start = io.BytesIO(samples.legacy_bytes(None))
    for _ in range(3):
        pickle.load(start)
    obj = b"\x80\2ccollections\nOrderedDict\n](" + entry(b"a", b"1") + entry(b"b", b"2") + b"e\x85R."
    storages = b"\x80\2](U\x011U\x012e." + (b"\1" + bytes(7) + b"\0\0\x80?") * 2
    outcome, output = mend(start.getvalue()[: start.tell()] + obj + storages[:-1])
    assert (outcome.lost_tensors, torch.load(output)) == (("b",), {"a": torch.ones(1)})


def test_a_damaged_directory_entry_loses_nothing(mend):
    whole = zip_bytes(samples.training_state())
    outcome, output = mend(flipped(whole, whole.rindex(b"archive/data/3") - 30))
    assert (outcome.result.verdict, outcome.lost_tensors) == ("damaged", ())
    assert leaves(torch.load(output)) == leaves(samples.training_state())


def test_torchscript_is_rebuilt_only_if_it_is_all_there(mend):
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(samples.small_model()), buffer)
    whole = buffer.getvalue()
    assert mend(flipped(whole, span_of(whole, "data/0")[0]))[0].refusal
    assert mend(whole[: span_of(whole, "constants.pkl")[0]])[0].refusal
    assert mend(whole[: span_of(whole, "data.pkl").stop + 16])[0].refusal
    assert torch.equal(torch.jit.load(mend(whole[:-99])[1])(torch.ones(3)), samples.small_model()(torch.ones(3)))


def test_safetensors_keeps_its_metadata_and_drops_a_tensor_that_is_out_of_place(mend):
    whole = samples.safetensors_bytes({name: torch.full([2], ord(name)) for name in "abc"})
    outcome, output = mend(whole.replace(b"[16,32]", b"[12,28]"), "model.safetensors")
    with safetensors.safe_open(output, "pt") as file:
        assert (outcome.lost_tensors, file.metadata(), file.get_tensor("c").tolist()) == (
            ("b",),
            {"format": "pt", "torchward_lost_tensors": '["b"]'},
            [99] * 2,
        )


def test_nothing_is_written_if_nothing_can_be_recovered(mend):
    whole = zip_bytes(torch.ones(999))
    broken_pickle = samples.zip_of({"a/data.pkl": b"\x80\x02\xff...", "a/version": b"3\n"})
    for data in (
        whole[:100],
        whole[:2000],
        flipped(whole, span_of(whole, "data.pkl")[9]),
        broken_pickle,
        b"",
        b"<html>",
    ):
        outcome, output = mend(data)
        assert outcome.refusal
        assert not output.exists()


def test_bytes_that_were_added_never_shift_a_tensor_that_is_kept(mend):
    obj = {name: torch.full([50], float(ord(name))) for name in "abc"}
    assert mend(samples.safetensors_bytes(obj).replace(b"B\0\0", b"B\r\0\0", 1), "model.safetensors")[0].refusal
    whole = samples.legacy_bytes(obj)
    outcome, output = mend(whole[:-300] + b"\r" + whole[-300:])
    assert len(outcome.lost_tensors) == 2
    assert leaves(torch.load(output)).items() <= leaves(obj).items()


@pytest.mark.parametrize("cut", [0, 30])
def test_a_wrong_length_in_a_header_never_gives_a_tensor_its_neighbour_s_numbers(mend, cut):
    saved = numbered(0)
    data = zip_bytes(saved)
    extra_length = data.rindex(b"PK\x03\x04", 0, span_of(data, "data/2")[0]) + 28
    for bit in range(16):
        _, output = mend(flipped(data, extra_length + bit // 8, bit % 8)[: len(data) - cut])
        assert leaves(torch.load(output)) == leaves({key: value for key, value in saved.items() if key != "2"})


def test_bytes_that_were_dropped_never_give_a_tensor_a_later_one_s_numbers(mend):
    saved = numbered(0)
    data = zip_bytes(saved)
    outcome, output = mend(data[: span_of(data, "data/2")[0]] + data[span_of(data, "data/4")[0] :])
    assert outcome.lost_tensors == ("2", "3", "4")
    assert leaves(torch.load(output)) == leaves({key: saved[key] for key in "01567"})


@pytest.mark.parametrize("record", ["byteorder", "version"])
def test_a_record_that_lost_the_flag_for_its_descriptor_is_not_copied_empty(mend, record):
    data = zip_bytes(saved := {"w": torch.ones(3)})
    flags = data.rindex(b"PK\x03\x04", 0, span_of(data, record)[0]) + 6
    _, output = mend(flipped(data, flags, 3)[:-30])
    assert leaves(torch.load(output)) == leaves(saved)


def numbered(first):
    return {str(number): torch.full((4,), float(first + number)) for number in range(8)}


def test_a_file_spliced_from_two_saves_never_gives_a_mix_of_them(mend):
    older, newer = zip_bytes(numbered(100)), zip_bytes(saved := numbered(0))
    for joint in range(span_of(newer, "data/0").stop, span_of(newer, "data/7").stop, 13):
        outcome, output = mend(older[:joint] + newer[joint:])
        assert outcome.lost_tensors
        kept = {key: value for key, value in saved.items() if key not in outcome.lost_tensors}
        assert leaves(torch.load(output)) == leaves(kept)


def test_one_save_s_pickle_is_never_put_on_another_s_storages(mend):
    older, newer = zip_bytes(numbered(100) | {"step": 1}), zip_bytes(numbered(0) | {"step": 2})
    joint = span_of(newer, "data/0").start
    assert "data.pkl" in mend(older[:joint] + newer[joint:])[0].refusal


def test_bytes_that_were_swapped_with_their_checksums_are_lost(mend):
    data = bytearray(zip_bytes(saved := numbered(0)))
    one, other = (slice(span.start, span.stop + 16) for span in (span_of(data, "data/2"), span_of(data, "data/5")))
    data[one], data[other] = data[other], data[one]
    outcome, output = mend(bytes(data))
    assert outcome.lost_tensors == ("2", "5")
    assert leaves(torch.load(output)) == leaves({key: saved[key] for key in "013467"})


def test_bytes_that_were_dropped_up_to_the_last_record_give_no_tensor_its_numbers(mend):
    data = zip_bytes(saved := numbered(0))
    outcome, output = mend(data[: span_of(data, "data/5").start] + data[span_of(data, "data/7").start :])
    assert outcome.lost_tensors == ("5", "6", "7")
    assert leaves(torch.load(output)) == leaves({key: saved[key] for key in "01234"})


def test_a_tensor_s_bytes_are_never_taken_for_the_byte_order(mend):
    data = zip_bytes(saved := numbered(0))
    _, output = mend(data[: span_of(data, "byteorder").start] + data[span_of(data, "data/0").start : -30])
    assert leaves(torch.load(output)) == leaves({key: saved[key] for key in "1234567"})


def test_a_layout_record_is_left_out_even_with_a_letter_in_the_wrong_case(mend):
    data = zip_bytes(saved := numbered(0))
    _, output = mend(data.replace(b".format_version", b".format_vErsion")[: span_of(data, "data/6").start])
    with config.patch({"load.calculate_storage_offsets": True}):
        assert leaves(torch.load(output, mmap=True)) == leaves({key: saved[key] for key in "012345"})
