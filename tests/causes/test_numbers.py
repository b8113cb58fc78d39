"""What a cause makes of the numbers and names in its error."""

import pytest

from tests.diagnosis.reading import diagnosis_of
from torchward.findings import as_text


def said(log):
    return as_text(diagnosis_of(log).findings[0])


def gpu_error(asked, free, used, idle):
    return (
        f"torch.OutOfMemoryError: CUDA out of memory. Tried to allocate {asked} GiB. GPU 0 has a total capacity of "
        f"40.00 GiB of which {free} GiB is free. Of the allocated memory {used} GiB is allocated by PyTorch, and "
        f"{idle} GiB is reserved by PyTorch but unallocated. Try PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    )


@pytest.mark.parametrize(
    ("log", "expected", "unwanted"),
    [
        (gpu_error(2, 1, 28, 10), "is fragmented", "nvidia-smi"),
        (gpu_error(2, 1, 38, 0.2), "really full", "ALLOC_CONF"),
        (gpu_error(2, 1, 4, 0.2), "something else is using the GPU", "ALLOC_CONF"),
        (gpu_error(2, 30, 8, 0.2), "2.00 GiB was refused with 30.00 GiB free", "really full"),
        (gpu_error(90, 30, 8, 1), "larger than the whole GPU", "ALLOC_CONF"),
        (
            "RuntimeError: CUDA out of memory. Tried to allocate 1.00 GiB (GPU 0; 11.00 GiB total capacity; 6.00 GiB "
            "already allocated; 200.00 MiB free; 10.00 GiB reserved in total by PyTorch)",
            "max_split_size_mb",
            "really full",
        ),
    ],
)
def test_a_fragmented_gpu_is_told_from_a_full_or_shared_one(log, expected, unwanted):
    assert expected in said(log)
    assert unwanted not in said(log)


def test_an_empty_array_is_given_its_true_size():
    log = "MemoryError: Unable to allocate 0 bytes for an array with shape (536870912, 0, 3) and data type float64"
    assert "12 GiB (12,884,901,888 bytes)" in said(log)


def test_an_absurd_request_is_put_down_to_a_shape():
    assert "wrong shape" in said("MemoryError: Unable to allocate 7.28 TiB for an array with shape (1000000, 1000000)")


@pytest.mark.parametrize(
    ("missing", "unexpected", "expected"),
    [
        ('"fc.weight", "fc.bias"', '"module.fc.weight", "module.fc.bias"', 'k.removeprefix("module.")'),
        ('"module.fc.weight"', '"fc.weight"', '"module." + k'),
        ('"fc.weight"', '"_orig_mod.fc.weight"', "torch.compile"),
        ('"fc.weight"', '"epoch", "state_dict"', 'state["state_dict"]'),
        ('"fc.weight"', '"module.head.weight", "stem.bias"', "same code and settings"),
    ],
)
def test_mismatched_keys_get_the_fix_for_how_they_differ(missing, unexpected, expected):
    log = (
        "RuntimeError: Error(s) in loading state_dict for Net:\n"
        f"\tMissing key(s) in state_dict: {missing}. \n\tUnexpected key(s) in state_dict: {unexpected}. \n"
    )
    assert expected in said(log)


def test_a_harmless_global_may_be_allowed_and_a_dangerous_one_may_not():
    log = (
        "UnpicklingError: Weights only load failed. Unsupported global: GLOBAL {} was not an allowed global by default"
    )
    assert "add_safe_globals([argparse.Namespace])" in said(log.format("argparse.Namespace"))
    assert "Do not load this file" in said(log.format("posix.system"))
    assert "add_safe_globals" not in said(log.format("posix.system"))


def test_a_hangup_is_told_from_a_time_limit():
    assert "tmux" in said("SignalException: Process 41 got signal: 1")
    assert "--time=" in said(
        "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2025-03-04T10:11:12 DUE TO TIME LIMIT ***"
    )


@pytest.mark.parametrize(
    ("log", "expected", "unwanted"),
    [
        (gpu_error(2, 1, 30, 8).replace("CUDA", "HIP"), "PYTORCH_HIP_ALLOC_CONF=", "PYTORCH_CUDA_ALLOC_CONF=max"),
        ("ValueError: No available memory for the cache blocks.", "max_model_len", "gradients"),
        ("RuntimeError: DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes", "paging", "free -h"),
        ("ValueError: loaded state dict has a different number of parameter groups", "new optimizer", "keys differ"),
        ("RuntimeError: The checkpoint being loaded used a DP world size of 8", "as many GPUs", "keys differ"),
        ("ModuleNotFoundError: No module named 'numpy._core'", "upgrade numpy", "zipfile"),
        ("DistStoreError: Timed out after 9 seconds waiting for clients. 1/2 clients joined.", "every node", "batches"),
        ("RuntimeError: open file failed with strerror: No space left on device", "df -i", "quota"),
        ("cp: error writing 'out/a.pt': No space left on device", "df -h out", "df -i"),
        ("BrokenProcessPool: A process in the process pool was terminated abruptly", "(possible)", "(likely)"),
        ("DistNetworkError: no store\nframe #2: c10::DistNetworkError::DistNetworkError()", "no store", "frame #"),
        ("RuntimeError: Cannot use it with files saved in the legacy .tar format", "zeros", "add_safe_globals"),
        ("OSError: [Errno 37] No locks available", "local disk", "lsof"),
        ("OSError: [Errno 98] error while attempting to bind on address ('::1', 7860)", "-i :7860", "torchrun"),
        ("The worker died. Some common causes include: (1) it was killed by the OOM killer", "(likely)", "(certain)"),
    ],
)
def test_the_advice_fits_the_error(log, expected, unwanted):
    assert expected in said(log)
    assert unwanted not in said(log)


@pytest.mark.parametrize("part", ["checkpoint-6/trainer_state.json", "final/__0_0.distcp", "final/.metadata"])
def test_an_older_checkpoint_is_sought_beside_the_damaged_folder_not_inside_it(part):
    log = f"FileNotFoundError: [Errno 2] No such file or directory: 'out/{part}'"
    assert "torchward latest out" in [fix.command for fix in diagnosis_of(log).findings[0].fixes]
