"""Things to save: every kind of tensor, in the containers that checkpoints are made of."""

import io
import warnings
from collections import OrderedDict

import torch
from hypothesis import strategies as st

# The sub-byte integers are placeholders, which torch itself cannot save.
DTYPES = sorted({*torch.storage._dtype_to_storage_type_map(), *torch.storage._new_dtypes()}, key=str)
DENSE_DTYPES = [dtype for dtype in DTYPES if not str(dtype).startswith("torch.q")]


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """Has no storage of its own, like a DTensor."""

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def noise(size, seed=0):
    return torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


def by_torch(obj, **options):
    torch.save(obj, file := io.BytesIO(), **options)
    return file.getvalue()


def _with_note(tensor):
    tensor.note = ["kept", torch.ones(2)]
    return tensor


_KINDS = [
    lambda m: m.to_sparse(),
    lambda m: m.to_sparse_csr(),
    lambda m: m.to_sparse_bsc((1, 1)),
    lambda m: torch.quantize_per_tensor(m, 0.1, 3, torch.qint8),
    lambda m: torch.quantize_per_tensor(m, 0.1, 3, torch.quint4x2),
    lambda m: torch.quantize_per_channel(m, torch.ones(len(m)), torch.zeros(len(m)).long(), 0, torch.quint8),
    lambda m: torch.nested.nested_tensor([m[0], m[0, 1:]]),
    lambda m: m.as_subclass(Tagged),
    lambda m: torch.complex(m, m).conj(),
    lambda m: torch.complex(m, m).conj().imag,
    lambda m: m.to("meta"),
    lambda m: m.requires_grad_(),
    lambda m: m.requires_grad_() * 2,
    lambda m: m[:1].expand(5, -1),
    lambda m: m.untyped_storage(),
    lambda m: m.storage(),
    lambda m: [m, m, m.T, m[1:], m.view(-1)[::2]],
    lambda m: [tied := torch.nn.Parameter(m), tied, tied.data],
    lambda m: torch.nn.Linear(2, 2).state_dict(keep_vars=True) | {"m": m},
    lambda m: torch.tensor([*b"PK\x07\x08", *range(m.numel())], dtype=torch.uint8),
    _with_note,
    Wrapper,
]


def of_each_kind(rows=3, columns=5):
    return [_make(kind, rows, columns) for kind in _KINDS]


def _make(kind, rows, columns):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return kind(noise(rows * columns).float().view(rows, columns))


@st.composite
def _dense(draw):
    dtype = draw(st.sampled_from(DENSE_DTYPES))
    shape = torch.Size(draw(st.lists(st.integers(0, 7), max_size=4)))
    storage = noise(shape.numel() * dtype.itemsize, draw(st.integers(0, 9))).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, 0, shape)


_sides = st.integers(1, 6)
_keys = st.text(max_size=4) | st.sampled_from(["storage", "cpu", "0"]) | st.integers()
_leaves = st.one_of(
    _dense(),
    st.builds(_make, st.sampled_from(_KINDS), _sides, _sides),
    _keys | st.none() | st.booleans() | st.floats(allow_nan=False) | st.sampled_from(DTYPES),
)
objects = st.recursive(
    _leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=5),
        st.lists(inner, max_size=5).map(tuple),
        st.dictionaries(_keys, inner, max_size=5),
        st.dictionaries(_keys, inner, max_size=5).map(OrderedDict),
    ),
    max_leaves=12,
)
