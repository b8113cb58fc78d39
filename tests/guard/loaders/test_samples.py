import ctypes
import faulthandler
import os

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from tests.guard.jobs import forked, printed, protect
from tests.guard.loaders.datasets import Failing


def corrupt():
    raise OSError("image file is truncated")


def failure_of(dataset, kind=OSError, **options):
    with pytest.raises(kind) as caught:
        list(DataLoader(dataset, **{"batch_size": 8, **options}))
    return printed(caught.value)


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "shuffle": True}, {"batch_size": None, "num_workers": 1}])
@forked
def test_a_failing_sample_is_named_by_its_index(options):
    protect()
    assert "the sample that failed is dataset[13]\n" in failure_of(Failing(13, corrupt), **options)


@forked
def test_a_sample_is_traced_into_the_dataset_that_holds_it():
    protect()
    assert "dataset[53], which is Failing[13]" in failure_of(ConcatDataset([Failing(-1, None), Failing(13, corrupt)]))
    assert "Failing[13]" in failure_of(Subset(Failing(13, corrupt), range(10, 20)))


@forked
def test_a_batch_that_does_not_collate_blames_no_single_sample():
    protect()
    text = failure_of(Failing(13, lambda: torch.zeros(3)), RuntimeError)
    assert "the batch that failed holds the samples [8, 9, 10, 11, 12, 13, 14, 15]" in text


@forked
def test_a_key_error_keeps_its_key():
    protect()
    with pytest.raises(KeyError) as caught:
        list(DataLoader(Failing(3, lambda: {}["label"])))
    assert (caught.value.args[0], "dataset[3]" in printed(caught.value)) == ("label", True)


@pytest.mark.parametrize("crash", [lambda: ctypes.string_at(0), os.abort], ids=["SIGSEGV", "SIGABRT"])
@forked
def test_a_worker_that_dies_of_a_signal_leaves_its_stack_and_its_sample(crash, capfd):
    faulthandler.disable()
    protect()
    assert "DataLoader worker" in failure_of(Failing(13, crash), RuntimeError, num_workers=1)
    stack = capfd.readouterr().err
    assert "in __getitem__" in stack and "in <loading sample 13>" in stack
