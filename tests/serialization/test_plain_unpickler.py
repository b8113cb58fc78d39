"""The fast path against torch's `weights_only` unpickler: whatever the first accepts, the second reads the same."""

import argparse
import io
import pickle
import pickletools
import warnings
import zipfile
from collections import OrderedDict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import _weights_only_unpickler

import torchward
from tests.serialization.objects import by_torch, noise, objects, of_each_kind
from torchward.serialization import internals
from torchward.serialization.plain_unpickler import NotPlainError, unpickle_plain


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    optim = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 2)).sum().backward()
    optim.step()
    others = [-1, 300, 70_000, -(2**70), 0.5, None, "é", torch.bfloat16, model[0].weight, noise(8).view(2, 2, 2)[1]]
    return {"model": model.state_dict(), "optim": optim.state_dict(), "others": others, "again": [others]}


def pickle_of(obj):
    return zipfile.ZipFile(io.BytesIO(by_torch(obj))).read("archive/data.pkl")


def opcodes_of(data):
    starts = [start for *_, start in pickletools.genops(data)]
    return [data[start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]


def described(value, seen):
    """Types, values and attributes, and which objects and storages are the same ones."""
    if type(value) in (int, bool, float, str, type(None)):
        return type(value), repr(value)
    if id(value) in seen:
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, torch.Tensor):
        layout = value.dtype, value.shape, value.stride(), value.storage_offset(), value.requires_grad
        inner = [repr(layout), value.untyped_storage(), value._backward_hooks]
    elif isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        inner = [getattr(value, "_untyped_storage", None) or value.nbytes()]
    elif isinstance(value, dict):
        inner = [*value, *value.values(), getattr(value, "__dict__", None)]
    else:
        inner = value if isinstance(value, list | tuple) else [id(value)]
    return type(value), [described(each, seen) for each in inner]


def storages():
    """A `persistent_load` that needs no archive."""
    loaded = {}

    def load(saved):
        _, kind, key, _, count = saved
        if count not in range(100) or type(count) is not int:
            raise ValueError(count)
        storage = torch.UntypedStorage(count * 8)
        return loaded.setdefault(key, torch.TypedStorage(wrap_storage=storage, dtype=kind.dtype, _internal=True))

    return load


def assert_no_wider_than_torch(data):
    """Return whether the fast path accepted the pickle."""
    reference = _weights_only_unpickler.Unpickler(io.BytesIO(data), encoding="utf-8")
    reference.persistent_load = storages()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            ours = unpickle_plain(data, *internals._plain_globals(), storages())
        except NotPlainError:
            return False
        except (RuntimeError, AttributeError, AssertionError) as error:  # From the functions that both call.
            with pytest.raises(type(error)):
                reference.load()
            return False
        assert described(ours, {}) == described(reference.load(), {})
    return True


SMALL = opcodes_of(pickle_of([torch.nn.Linear(1, 2).state_dict(keep_vars=True), {"a": (1, 2.5, None)}, [-(2**40)]]))
SIMPLE = [bytes([code]) for code in b"()}]N\x88\x89t\x85\x86\x87suaebRQ"] + [b"K\x00", b"h\x00", b"q\x00"]
OTHERS = [each.code.encode("latin1") for each in pickletools.opcodes] + [
    b"cos\nsystem\n",
    b"cbuiltins\neval\n",
    b"ctorch\nload\n",
    b"ctorch\nfloat32\n",
    b"ctorch\nFloatStorage\n",
    b"ccollections\nOrderedDict\n)R",
    b"X\x03\x00\x00\x00\xed\xa0\x80",
    b"r\xff\xff\xff\xff",
]
opcodes = st.sampled_from(SIMPLE) | st.sampled_from(SMALL) | st.sampled_from(OTHERS) | st.binary(max_size=2)


def test_a_training_state_takes_the_fast_path():
    assert assert_no_wider_than_torch(pickle_of([training_state() for _ in range(3)]))


def test_no_single_opcode_added_or_replaced_is_read_otherwise_than_by_torch():
    changed = (
        b"".join([*SMALL[:at], new, *SMALL[at + dropped :]])
        for at in range(len(SMALL))
        for new in [b"", *SIMPLE]
        for dropped in (0, 1)
    )
    assert sum(map(assert_no_wider_than_torch, changed)) > len(SMALL)


@given(st.lists(st.tuples(st.integers(0, len(SMALL)), st.integers(0, 2), opcodes), max_size=4))
@settings(max_examples=300)
def test_a_changed_pickle_is_left_to_torch_or_read_the_same(changes):
    parts = list(SMALL)
    for at, dropped, new in changes:
        parts[at : at + dropped] = [new]
    assert_no_wider_than_torch(b"".join(parts))


@given(st.lists(opcodes, max_size=8))
@settings(max_examples=300)
def test_any_opcodes_are_left_to_torch_or_read_the_same(parts):
    assert_no_wider_than_torch(b"\x80\x02]}]" + b"".join(parts) + b".")


@pytest.mark.parametrize(
    "body",
    [
        b"]K\x01aK\x00K\x02s",  # Python's own unpickler accepts the first four.
        b"]K\x01a(K\x00K\x02u",
        b"ccollections\nOrderedDict\n)RN}\x86b",
        b"]2",
        b"}K\x01a",
        b"}(K\x01u",
        b"ctorch._utils\n_rebuild_tensor_v2\n}b",
        b"ctorch\nFloatStorage\n)R",
        b"K\x01\x85Q",
    ],
)
def test_what_torch_refuses_is_not_plain(body):
    with pytest.raises((pickle.UnpicklingError, IndexError, TypeError)):
        _weights_only_unpickler.load(io.BytesIO(data := b"\x80\x02" + body + b"."))
    with pytest.raises(NotPlainError):
        unpickle_plain(data, *internals._plain_globals(), storages())


def outcome(load, data, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return by_torch(load(io.BytesIO(data), weights_only=True, **options))
        except (pickle.UnpicklingError, RuntimeError) as error:
            return type(error), str(error)


@given(objects, st.sampled_from([None, "cpu", "meta"]))
@settings(max_examples=60)
def test_a_whole_load_gives_torchs_result_or_torchs_error(obj, device):
    data = by_torch(obj)
    assert outcome(torchward.load, data, map_location=device) == outcome(torch.load, data, map_location=device)


def test_what_is_not_plain_is_decided_by_torch_and_no_storage_is_read_twice():
    data, placed = by_torch([noise(4), argparse.Namespace(weight=noise(5)), of_each_kind()[0]]), []
    with pytest.raises(pickle.UnpicklingError, match=r"argparse\.Namespace was not an allowed global"):
        torchward.load(io.BytesIO(data), weights_only=True)
    with torch.serialization.safe_globals([argparse.Namespace]):
        loaded = torchward.load(io.BytesIO(data), lambda storage, _: placed.append(len(storage)), weights_only=True)
    assert torch.equal(loaded[1].weight, noise(5))
    assert placed.count(4) == 1


def test_a_global_that_torch_does_not_allow_is_not_plain(monkeypatch):
    allowed = dict(_weights_only_unpickler._get_allowed_globals())
    del allowed["collections.OrderedDict"]
    monkeypatch.setattr(_weights_only_unpickler, "_get_allowed_globals", lambda: allowed)
    with pytest.raises(pickle.UnpicklingError, match="OrderedDict"):
        torchward.load(io.BytesIO(by_torch(OrderedDict())), weights_only=True)


def test_torchs_unpickler_runs_only_when_needed_or_when_a_library_has_replaced_it(monkeypatch):
    data = by_torch(training_state())
    with monkeypatch.context() as patch:
        patch.setattr(_weights_only_unpickler, "_read_global_instruction", None)
        assert torchward.load(io.BytesIO(data), weights_only=True)["others"][0] == -1
    monkeypatch.setattr(_weights_only_unpickler.Unpickler, "load", lambda self: "scanned")
    assert torchward.load(io.BytesIO(data), weights_only=True) == "scanned"
