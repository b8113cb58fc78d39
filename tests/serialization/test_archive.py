"""What torchward writes is what torch writes, so whatever reads the one reads the other."""

import copyreg
import gc
import io
import mmap
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.serialization import config

from tests.serialization.objects import DENSE_DTYPES, by_torch, noise, objects, of_each_kind
from torchward.formats.zip.crc import crc32
from torchward.serialization import archive
from torchward.serialization.archive import Archive, ConcatenatedParts, RawBytes, can_pack, pack
from torchward.serialization.snapshot import Snapshot, StagingBuffer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def written(contents):
    contents.write_to((file := io.BytesIO()).write)
    assert file.tell() == contents.size
    return file.getvalue()


def packed(obj, **options):
    contents = pack(obj, **options)
    assert isinstance(contents, Archive)
    return written(contents)


class Digest:
    """A file too large to keep: its length, a checksum, and its last kilobytes, which hold the directory."""

    def __init__(self):
        self.state = (0, 0, b"")

    def write(self, data):
        size, crc, tail = self.state
        self.state = (size + len(data), crc32(data, crc), (tail + bytes(data[-4096:]))[-4096:])

    def flush(self):
        pass


@settings(max_examples=300)
@given(objects, st.integers(2, pickle.HIGHEST_PROTOCOL), st.sampled_from([1, 16, 64, 4096]))
def test_any_object_gives_torchs_bytes(obj, protocol, alignment):
    with config.patch("save.storage_alignment", alignment):
        assert packed(obj, protocol=protocol) == by_torch(obj, pickle_protocol=protocol)


def test_each_kind_and_dtype_gives_torchs_bytes():
    obj = [of_each_kind(), [noise(48).view(dtype) for dtype in DENSE_DTYPES]]
    assert packed(obj) == by_torch(obj)


@given(st.lists(st.sampled_from([0, 1, 2**17 - 80, 2**17, 2**20 - 1, 2**20, 2**20 + 1, 2**21 + 5]), max_size=4))
@settings(max_examples=30)
def test_storages_of_any_size_give_torchs_bytes(sizes):
    obj = [noise(size) for size in sizes]
    assert packed(obj) == by_torch(obj)


def test_over_65535_records_give_torchs_bytes():
    obj = [torch.UntypedStorage(index % 3).fill_(7) for index in range(66_000)]
    assert packed(obj) == by_torch(obj)


def test_over_4_gib_gives_torchs_bytes():
    size = 2**32 - 1  # The first that needs zip64. Pages that are only read take no memory.
    zeros = torch.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE), dtype=torch.uint8)
    obj = [noise(5), zeros, noise(0), noise(9)]
    ours, theirs = Digest(), Digest()
    (contents := pack(obj)).write_to(ours.write)
    torch.save(obj, theirs)
    assert ours.state == theirs.state
    assert contents.size == theirs.state[0]


@given(st.lists(objects | st.binary().map(RawBytes), max_size=4))
@settings(max_examples=60)
def test_snapshot_holds_its_parts_end_to_end(things):
    parts = [thing if isinstance(thing, RawBytes) else pack(thing) for thing in things]
    expected = [thing.data if isinstance(thing, RawBytes) else by_torch(thing) for thing in things]
    buffer = StagingBuffer(ConcatenatedParts(parts).size)
    buffer.memory[:] = b"\xff" * len(buffer.memory)
    snapshot = Snapshot(parts, buffer)
    assert [snapshot.part(index).data for index in range(len(parts) // 2)] == expected[: len(parts) // 2]
    assert written(snapshot) == written(ConcatenatedParts(parts)) == b"".join(expected)


@pytest.mark.parametrize("as_if_on_a_device", [False, True])
def test_snapshot_keeps_the_old_values_and_no_tensor(as_if_on_a_device, monkeypatch):
    if as_if_on_a_device:
        monkeypatch.setattr("torchward.serialization.snapshot.CPU", None)
    obj = [noise(17 << 20), noise(3), noise(0), noise(33 << 20)]
    expected = by_torch(obj)
    gc.collect()  # Some versions of torch.save leave the storages in a cycle.
    contents = pack(obj)
    snapshot = Snapshot([contents], StagingBuffer(contents.size))
    storage = StorageWeakRef(obj[0].zero_().untyped_storage())
    del obj, contents
    assert storage.expired()
    assert written(snapshot) == expected


def test_one_memory_as_two_dtypes_is_refused_as_by_torch():
    tensor = torch.ones(4)
    for save in (by_torch, packed):
        with pytest.raises(RuntimeError, match="view the same data as different types"):
            save([tensor, tensor.view(torch.int32)])


def test_hook_that_will_be_lost_is_warned_of():
    (tensor := torch.ones(2, requires_grad=True)).register_hook(print)
    with pytest.warns(UserWarning, match="backward hook"):
        packed(tensor)


@pytest.mark.parametrize("way", ["copyreg", "method", "tagger"])
def test_what_other_libraries_registered_is_obeyed(way, monkeypatch):
    plain = packed(tensor := torch.ones(2))
    if way == "copyreg":
        monkeypatch.setitem(copyreg.dispatch_table, torch.Tensor, lambda tensor: (list, (tensor.tolist(),)))
    elif way == "method":
        monkeypatch.setattr(torch.Tensor, "__reduce_ex__", lambda self, protocol: (list, (self.tolist(),)))
    else:
        registry = [(1, lambda storage: "elsewhere", lambda storage, tag: None), *torch.serialization._package_registry]
        monkeypatch.setattr(torch.serialization, "_package_registry", registry)
    assert packed(tensor) == by_torch(tensor) != plain


def test_storage_that_shrinks_before_it_is_written_is_an_error_not_a_crash():
    contents = pack(tensor := torch.ones(1 << 20))
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="resized or freed"):
        written(contents)


@pytest.mark.parametrize("enabled", [True, False])
def test_collector_is_left_as_it_was_found(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(TypeError):
            pack(number for number in "12")
        assert gc.isenabled() == enabled
    finally:
        gc.enable()


def test_torch_that_writes_other_bytes_is_left_to_write_them(monkeypatch):
    original = torch.serialization._save

    def with_another_record(obj, writer, *options):
        original(obj, writer, *options)
        writer.write_record(".novelty", "1", 1)

    monkeypatch.setattr(torch.serialization, "_save", with_another_record)
    monkeypatch.setattr(archive, "_matches_torch", archive._matches_torch.__wrapped__)
    assert not can_pack()
    assert b".novelty" in written(pack(torch.ones(2)))
