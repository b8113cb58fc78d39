"""`torchward run` and `torchward doctor` on a real GPU."""

import json
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from tests.support.processes import torchward
from torchward.host.gpus import read_gpus

GIB = 1 << 30


def run_job(source):
    """Run a script under `torchward run`, and return the finished process and the run's report."""
    Path("job.py").write_text("import os, time, torch\n" + textwrap.dedent(source))
    job = torchward("run", "--record", "record", "--", sys.executable, "job.py", timeout=120)
    return job, json.loads(torchward("report", "record", "--json").stdout)


def test_guarded_job_saves_torchs_bytes_and_its_gpu_memory_is_sampled():
    pytest.importorskip("pynvml")
    job, report = run_job("""
        model = torch.nn.Linear(3000, 3000).cuda()
        state = {"model": model.state_dict(), "half": torch.randn(999, device="cuda").bfloat16()}
        for folder, save in (("guarded", torch.save), ("plain", torch.save.__wrapped__)):
            os.mkdir(folder)
            save(state, f"{folder}/model.pt")
        torch.testing.assert_close(torch.load("guarded/model.pt"), state, rtol=0, atol=0)
        torch.jit.save(torch.jit.script(model), "script.pt")
        assert torch.equal(torch.jit.load("script.pt").weight, model.weight)
        loader = torch.utils.data.DataLoader(range(8), num_workers=2, pin_memory=True)
        assert sum(batch.cuda(non_blocking=True) for batch in loader) == 28
        held = torch.ones(2 << 30, dtype=torch.uint8, device="cuda")
        time.sleep(5)
    """)
    assert (job.returncode, report["findings"]) == (0, []), job.stderr
    assert "torchward" not in job.stderr
    assert Path("guarded/model.pt").read_bytes() == Path("plain/model.pt").read_bytes()
    assert report["saves"] >= 2
    gpus = [resource for resource in report["resources"] if resource["name"].startswith("gpu:")]
    assert any(2 * GIB < gpu["peak"] <= gpu["limit"] for gpu in gpus), report["resources"]


def test_guarded_load_refuses_a_flipped_bit():
    torch.save({"weight": torch.ones(1 << 22, device="cuda")}, "a.pt")
    data = bytearray(Path("a.pt").read_bytes())
    data[len(data) // 2] ^= 1
    Path("a.pt").write_bytes(data)
    job, report = run_job("torch.load('a.pt')")
    assert (job.returncode, report["findings"][0]["cause"]) == (1, "checkpoint-corrupt"), job.stderr
    assert "1 tensor affected: weight" in job.stderr


def test_cuda_tensor_is_shared_with_a_spawned_process_under_the_guard():
    job, _ = run_job("""
        def add_one(rank, tensor):
            tensor.add_(1)
            torch.cuda.synchronize()

        if __name__ == "__main__":
            tensor = torch.zeros(9, device="cuda").share_memory_()
            torch.multiprocessing.spawn(add_one, (tensor,))
            print(tensor.sum().item())
    """)
    assert (job.returncode, job.stdout) == (0, "9.0\n"), job.stderr


@pytest.mark.parametrize(
    ("source", "detail"),
    [
        ("held = [torch.empty(1 << 30, dtype=torch.uint8, device='cuda') for _ in range(9999)]", "really full"),
        ("torch.empty(1 << 40, device='cuda')", "larger than the whole GPU"),
    ],
    ids=["full", "oversized"],
)
def test_real_out_of_memory_error_is_explained(source, detail):
    job, report = run_job(source)
    (finding,) = report["findings"]
    assert (job.returncode, finding["cause"], finding["confidence"]) == (1, "gpu-oom", "certain")
    assert detail in job.stderr


def test_cuda_in_a_forked_worker_is_explained():
    job, report = run_job("""
        torch.ones(1, device="cuda")
        to_gpu = lambda batch: torch.tensor(batch).cuda()
        list(torch.utils.data.DataLoader(range(8), num_workers=1, collate_fn=to_gpu, multiprocessing_context="fork"))
    """)
    assert (job.returncode, report["findings"][0]["cause"]) == (1, "cuda-after-fork"), job.stderr


def test_nvml_and_torch_agree_on_the_gpu():
    pytest.importorskip("pynvml")
    properties = torch.cuda.get_device_properties(0)
    (gpu,) = [gpu for gpu in read_gpus() if gpu.uuid == f"GPU-{properties.uuid}"]
    assert gpu.name == properties.name
    assert gpu.total == pytest.approx(properties.total_memory, rel=0.05)


def test_doctor_warns_only_when_another_process_holds_the_gpu():
    pytest.importorskip("pynvml")

    def doctor():
        uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
        return torchward("doctor", "--quick", "--json", env={"CUDA_VISIBLE_DEVICES": uuid}).stdout

    idle = doctor()
    assert torch.cuda.get_device_name() in idle and "gpu-oom" not in idle
    held = torch.empty(int(torch.cuda.mem_get_info()[0] * 0.7), dtype=torch.uint8, device="cuda")
    busy = doctor()
    del held
    assert "gpu-oom" in [finding["cause"] for finding in json.loads(busy)["findings"]]


def test_doctor_runs_an_operation_on_the_gpu_and_finds_no_error():
    result = torchward("doctor", "--json")
    statuses = {check["name"]: check["status"] for check in json.loads(result.stdout)["checks"]}
    assert (result.returncode, statuses["driver"], statuses["cuda:0"]) == (0, "ok", "ok"), result.stdout


def test_doctor_says_that_cuda_visible_devices_names_no_gpu():
    report = json.loads(torchward("doctor", "--json", env={"CUDA_VISIBLE_DEVICES": "99"}).stdout)
    assert (report["findings"][0]["cause"], report["findings"][0]["severity"]) == ("no-usable-gpu", "error")
