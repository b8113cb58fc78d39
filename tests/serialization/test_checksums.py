import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serialization.objects import noise
from torchward.serialization import checksums


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 70)), max_size=6))
@settings(max_examples=50)
def test_crcs_are_zlibs_however_the_work_is_split(spans):
    tensors = [noise(160, seed).view(torch.int16)[start : start + size] for seed, (start, size) in enumerate(spans)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checksums, "_BYTES_PER_TASK", 32)
        assert checksums.crcs(tensors) == [zlib.crc32(tensor.numpy().tobytes()) for tensor in tensors]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int8, torch.complex64], ids=str)
def test_the_hash_for_gpus_tells_apart_what_a_plain_sum_would_not(dtype, monkeypatch):
    monkeypatch.setattr(checksums, "_WORDS_PER_KERNEL", 4)
    checksums._weights.cache_clear()
    values = torch.arange(1, 19).to(dtype)
    others = [-values, values.flip(0), values.roll(4), torch.cat([values[:-1], values[:1]])]
    first, copy, *rest = (each.tolist() for each in checksums.weighted_sums([values, values.clone(), *others]))
    checksums._weights.cache_clear()
    assert first == copy
    assert first not in rest
