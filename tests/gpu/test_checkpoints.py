import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import torchward
from tests.support.processes import run

TRAIN = Path(__file__).with_name("train.py")
RANKS = {"single": 1, "ddp": 1, "fsdp": 1, "gloo": 2}


def train(mode, folder, *stop_at):
    env = {"WORLD_SIZE": RANKS[mode], "RENDEZVOUS": f"file://{folder.parent / uuid.uuid4().hex}"}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}

    def run_rank(rank):
        return run(sys.executable, TRAIN, mode, folder, *stop_at, env=env | {"RANK": rank}, timeout=120)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run_rank, range(RANKS[mode])))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Start every job at once, because each spends most of its time importing torch and starting CUDA."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    pytest.importorskip("torchdata")
    root = tmp_path_factory.mktemp("jobs")

    def stop_and_resume(mode):
        return train(mode, root / f"{mode}-resumed", 10), train(mode, root / f"{mode}-resumed")

    with ThreadPoolExecutor(2 * len(RANKS)) as pool:
        unbroken = {mode: pool.submit(train, mode, root / f"{mode}-unbroken") for mode in RANKS}
        resumed = {mode: pool.submit(stop_and_resume, mode) for mode in RANKS}
    return root, {mode: (unbroken[mode].result(), *resumed[mode].result()) for mode in RANKS}


@pytest.mark.parametrize("mode", RANKS)
def test_job_that_got_sigterm_resumes_to_the_same_bits(jobs, mode):
    root, results = jobs
    for rank, (unbroken, stopped, resumed) in enumerate(zip(*results[mode], strict=True)):
        assert unbroken.returncode == 0, unbroken.stderr
        assert stopped.returncode == 128 + signal.SIGTERM, stopped.stderr
        assert resumed.returncode == 0, resumed.stderr
        assert [line for line in resumed.stdout.splitlines() if line.isdigit()] == list(map(str, range(11, 21)))
        expected, actual = (torch.load(root / f"{mode}-{name}-result-{rank}.pt") for name in ("unbroken", "resumed"))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert torchward.latest(root / f"{mode}-resumed") is not None


@pytest.mark.parametrize("background", [False, True])
def test_restore_puts_each_tensor_back_on_its_own_device(background):
    last_gpu = torch.device("cuda", torch.cuda.device_count() - 1)

    def make_state(value):
        return {"gpu": torch.full((9,), value, device=last_gpu), "list": [torch.full((9,), value)]}

    torchward.Checkpoints("ckpt", background=background).save(1, make_state(1.0))
    state = make_state(0.0)
    assert torchward.Checkpoints("ckpt").restore(state) == 1
    torch.testing.assert_close(state, make_state(1.0))
