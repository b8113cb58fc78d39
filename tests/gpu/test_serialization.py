import gc
import io
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import torchward
from tests.support.processes import run
from torchward.serialization import background, snapshot
from torchward.serialization.archive import can_pack
from torchward.storage.files.stream import address_of

MIB = 1 << 20
SLOW_KERNEL_CYCLES = 400_000_000


@pytest.fixture(autouse=True)
def _no_buffers(monkeypatch):
    monkeypatch.setattr(background, "_pool", background._BufferPool())


@pytest.fixture
def state():
    weight = torch.randn(700, 900, device="cuda")
    dtypes = (torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.int64, torch.bool)
    return {
        "weight": weight,
        "view": weight.T[5:],
        "large": torch.randn(9 * MIB + 3, device="cuda"),
        "parameter": torch.nn.Parameter(torch.randn(33, device="cuda")),
        "dtypes": [torch.randn(1000, device="cuda").to(dtype) for dtype in dtypes],
        "channels_last": torch.randn(2, 3, 4, 5, device="cuda").to(memory_format=torch.channels_last),
        "empty": torch.empty(0, device="cuda"),
        "scalar": torch.tensor(3.0, device="cuda"),
        "host": torch.randn(MIB),
        "pinned": torch.randn(MIB).pin_memory(),
    }


def by_torch(obj):
    torch.save(obj, file := io.BytesIO())
    return file.getvalue()


def save_and_wait(obj, path):
    torchward.save_async(obj, path).result()


def is_pinned(buffer):
    return torch.frombuffer(buffer.memory, dtype=torch.uint8).is_pinned()


either_save = pytest.mark.parametrize("save", [torchward.save, save_and_wait])


@either_save
@pytest.mark.parametrize("default_device", ["cpu", "cuda"])
def test_saved_file_has_torchs_bytes(save, state, default_device):
    state["sparse"] = torch.eye(9, device="cuda").to_sparse()
    with torch.device(default_device):
        assert can_pack()
        save(state, "archive.pt")
    assert Path("archive.pt").read_bytes() == by_torch(state)


@either_save
def test_save_takes_no_gpu_memory(save, state):
    torch.cuda.reset_peak_memory_stats()
    save(state, "a.pt")
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize(
    "where",
    [None, "cpu", "cuda", torch.device("cuda", 0), {"cuda:0": "cpu"}, lambda storage, location: storage.cuda()],
    ids=["none", "cpu", "cuda", "device", "dict", "callable"],
)
def test_load_puts_tensors_where_torch_does(state, where, mmap):
    torch.save(state, "a.pt")
    assert by_torch(torchward.load("a.pt", where, mmap=mmap)) == by_torch(torch.load("a.pt", where, mmap=mmap))


def test_load_works_with_cuda_as_the_default_device(state):
    torch.save(state, "a.pt")
    with torch.device("cuda"):
        loaded = torchward.load("a.pt")
    assert by_torch(loaded) == by_torch(torch.load("a.pt"))


@pytest.mark.parametrize("mmap", [False, True])
def test_flipped_bit_never_reaches_the_gpu(state, mmap):
    data = bytearray(by_torch(state))
    data[zipfile.ZipFile(io.BytesIO(data)).getinfo("archive/data/1").header_offset + MIB] ^= 1
    Path("a.pt").write_bytes(data)
    with pytest.raises(torchward.DamagedCheckpoint, match="large"):
        torchward.load("a.pt", mmap=mmap)


@either_save
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_save_sees_the_work_that_is_queued_on_the_current_stream(save, on_side_stream):
    tensor = torch.zeros(16 * MIB, device="cuda")
    save(tensor, "a.pt")  # Pinning the first buffer would synchronize by itself.
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        torch.cuda._sleep(SLOW_KERNEL_CYCLES)
        tensor.fill_(1)
        save(tensor, "a.pt")
    assert torch.load("a.pt").eq(1).all()


def test_tensors_may_change_on_any_stream_once_save_async_returns():
    tensors, side = [torch.zeros(16 * MIB, device="cuda") for _ in range(4)], torch.cuda.Stream()
    saves = []
    for step in range(4):
        torch.cuda._sleep(SLOW_KERNEL_CYCLES // 4)  # A copy that was only queued would run after the change below.
        saves.append(torchward.save_async(tensors, f"{step}.pt"))
        with torch.cuda.stream(side):
            torch._foreach_add_(tensors, 1)
        side.synchronize()
    for step, future in enumerate(saves):
        future.result()
        assert all(tensor.eq(step).all() for tensor in torch.load(f"{step}.pt"))


def test_buffer_is_pinned_once_and_unpinned_when_it_is_replaced():
    save_and_wait(torch.ones(MIB, device="cuda"), "a.pt")
    (first,) = background._pool.idle
    save_and_wait(torch.ones(MIB, device="cuda"), "a.pt")
    assert background._pool.idle == [first] and is_pinned(first)
    memory = torch.frombuffer(first.memory, dtype=torch.uint8)
    del first
    save_and_wait(torch.ones(2 * MIB, device="cuda"), "a.pt")
    gc.collect()
    assert is_pinned(*background._pool.idle) and not memory.is_pinned()


def test_job_goes_on_if_cuda_refuses_to_pin_the_buffer():
    tensor = torch.arange(MIB, device="cuda")
    background._pool.idle.append(buffer := snapshot.StagingBuffer(16 * MIB))
    runtime, last_page = torch.cuda.cudart(), address_of(buffer.memory) + 16 * MIB
    assert int(runtime.cudaHostRegister(last_page, 4096, 0)) == 0  # CUDA refuses to register a page twice.
    try:
        save_and_wait(tensor, "a.pt")
        assert not is_pinned(buffer)
        assert torch.equal(torch.load("a.pt") + 1, tensor + 1)
    finally:
        runtime.cudaHostUnregister(last_page)


def test_save_async_writes_at_once_if_host_memory_is_short(state, monkeypatch):
    monkeypatch.setattr(background, "free_memory", lambda: MIB)
    assert torchward.save_async(state, "archive.pt").done()
    assert Path("archive.pt").read_bytes() == by_torch(state)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_loader_workers_may_fork_while_a_pinned_buffer_is_written(state):
    loader = torch.utils.data.DataLoader(range(8), num_workers=2, pin_memory=True, multiprocessing_context="fork")
    for step in range(3):
        state["weight"].fill_(step)
        future = torchward.save_async(state, "archive.pt")
        assert sum(loader) == 28
        future.result()
        assert Path("archive.pt").read_bytes() == by_torch(state)


def test_save_async_opens_no_context_on_another_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    script = """
import torch, torchward
for size in (1 << 20, 1 << 22):
    torchward.save_async(torch.ones(size, device="cuda:1"), "a.pt").result()
print(torch._C._cuda_hasPrimaryContext(0))
"""
    assert run(sys.executable, "-c", script).stdout == "False\n"
