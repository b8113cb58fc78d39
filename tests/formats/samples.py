"""Checkpoints to test on, generated and fixed, and ways to damage them."""

import io
import struct
import zipfile
from collections import OrderedDict

import numpy
import safetensors.torch
import torch
from hypothesis import strategies as st

from torchward import formats

COMMON_DTYPES = [
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool),
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
]
LEGACY_DTYPES = [*COMMON_DTYPES, torch.complex64, torch.complex128]
NEW_DTYPES = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]
ZIP_DTYPES = [*LEGACY_DTYPES, *NEW_DTYPES, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]

KEYS = st.text("abcé_", min_size=1, max_size=3)


@st.composite
def tensors(draw, dtypes):
    dtype, shape = draw(st.sampled_from(dtypes)), draw(st.lists(st.sampled_from([1, 2, 3, 1, 2, 3, 0]), max_size=4))
    random = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    count = torch.Size(shape).numel()
    raw = torch.randint(1, 2 if dtype is torch.bool else 256, [count * dtype.itemsize], generator=random)
    return raw.to(torch.uint8).view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


@st.composite
def checkpoints(draw, dtypes=ZIP_DTYPES):
    """Nested dicts and lists of tensors, with views, tied weights, parameters, plain values and maybe an optimizer."""
    pool = draw(st.lists(tensors(dtypes), min_size=1, max_size=5))
    shared = st.sampled_from(pool)
    leaves = st.one_of(
        shared,
        shared.map(lambda tensor: tensor.reshape(-1)[1:]),
        shared.map(lambda tensor: torch.nn.Parameter(tensor, requires_grad=False)),
        tensors(dtypes),
        st.one_of(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(max_size=3)),
    )

    def containers(inner):
        dicts = st.dictionaries(KEYS, inner, max_size=4)
        lists = st.lists(inner, min_size=1, max_size=3)
        return st.one_of(dicts, dicts.map(OrderedDict), lists, lists.map(tuple))

    checkpoint = {"first": pool[0], **draw(st.dictionaries(KEYS, st.recursive(leaves, containers, max_leaves=6)))}
    return checkpoint | training_state() if draw(st.booleans()) else checkpoint


def flat_checkpoints():
    return st.dictionaries(KEYS, tensors([*COMMON_DTYPES, *NEW_DTYPES]), min_size=1, max_size=6)


def small_model(width=3):
    torch.manual_seed(0)
    return torch.nn.Sequential(OrderedDict(fc=torch.nn.Linear(width, width), head=torch.nn.Linear(width, 2)))


def training_state(width=3):
    model = small_model(width)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(width)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optim": optimizer.state_dict(), "step": 7}


def zip_bytes(obj, **options):
    buffer = io.BytesIO()
    torch.save(obj, buffer, **options)
    return buffer.getvalue()


def legacy_bytes(obj, **options):
    return zip_bytes(obj, _use_new_zipfile_serialization=False, **options)


def safetensors_bytes(obj):
    return safetensors.torch.save(dict(obj), metadata={"format": "pt"})


def zip_of(records, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression, compresslevel=1) as archive:
        for name, data in records.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def npy_bytes(array):
    buffer = io.BytesIO()
    numpy.save(buffer, array)
    return buffer.getvalue()


def stable_baselines_bytes():
    """The records that stable-baselines3 2.9 writes, in its order."""
    state = training_state()
    files = {"pytorch_variables": {}, "policy": state["model"], "policy.optimizer": state["optim"]}
    records = {f"{name}.pth": zip_bytes(value) for name, value in files.items()}
    return zip_of({"data": '{"num_timesteps": 2048}', **records, "_stable_baselines3_version": "2.9.2"})


def records_of(data):
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def span_of(data, record):
    """Where a record's bytes lie, by the standard library's reading."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        info = next(info for info in archive.infolist() if info.filename.partition("/")[2] == record)
    start = info.header_offset + 30 + sum(struct.unpack_from("<HH", data, info.header_offset + 26))
    return range(start, start + info.compress_size)


def flipped(data, offset, bit=0):
    return data[:offset] + bytes([data[offset] ^ 1 << bit]) + data[offset + 1 :]


def verdict_on(data, name="model.pt"):
    return formats.verify_file(io.BytesIO(data), name)


def leaves(obj, name=""):
    """Each value by its dotted name. A tensor is given by its dtype, shape and bytes, so that NaNs compare."""
    if isinstance(obj, dict | list | tuple):
        parts = obj.items() if isinstance(obj, dict) else enumerate(obj)
        return {k: v for key, part in parts for k, v in leaves(part, f"{name}.{key}" if name else str(key)).items()}
    if isinstance(obj, torch.Tensor):
        raw = obj.detach().clone().reshape(-1).view(torch.uint8).tolist() if obj.numel() else []
        return {name: (type(obj), obj.dtype, obj.shape, raw)}
    return {name: obj}


def causes_of(result):
    return [finding.cause for finding in result.findings]
