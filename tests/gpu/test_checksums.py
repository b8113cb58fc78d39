import torch

from torchward.serialization import checksums


def tensors():
    values = torch.randn(5_000_001, generator=torch.Generator().manual_seed(0))
    return [values, values[1:].bfloat16(), values[:7].gt(0), values[3], values[:0], values[:4].double()]


def test_crcs_on_the_gpu_are_those_on_the_cpu():
    assert checksums.crcs([each.cuda() for each in tensors()]) == checksums.crcs(tensors())


def test_fingerprints_match_for_copies_and_differ_for_one_changed_value():
    first, second = ([each.cuda() for each in tensors()] for _ in range(2))
    second[0][-1] += 1
    same = [a == b for a, b in zip(checksums.fingerprints(first), checksums.fingerprints(second), strict=True)]
    assert same == [False, True, True, True, True, True]
