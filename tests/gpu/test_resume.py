import json
import signal
import sys

import torch

from tests.support.processes import run, torchward

JOB = """
import os, signal, sys, torch
torch.manual_seed(0)
device = "cuda"
layers = [torch.nn.Linear(64, 256), torch.nn.BatchNorm1d(256), torch.nn.Dropout(), torch.nn.Linear(256, 4)]
model = torch.nn.Sequential(*layers).to(device)
optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(device)
ema = {name: value.detach().clone() for name, value in model.named_parameters()}
data = torch.utils.data.TensorDataset(torch.randn(640, 64), torch.randint(4, (640,)))
loader = torch.utils.data.DataLoader(data, 32, shuffle=True, num_workers=2, pin_memory=True)
step = 0
for epoch in range(3):
    for inputs, labels in loader:
        with torch.autocast(device):
            loss = torch.nn.functional.cross_entropy(model(inputs.to(device, non_blocking=True)), labels.to(device))
        scaler.scale(loss).backward()
        step += 1
        if step % 2 == 0:
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
            for name, value in model.named_parameters():
                ema[name].lerp_(value.detach(), 0.1)
        if step == 25 and "STOP" in os.environ:
            os.kill(os.getpid(), int(os.environ["STOP"]))
torch.save([model.state_dict(), ema], "final.pt")
"""


def test_a_job_on_the_gpu_resumes_exactly(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    assert run(sys.executable, "job.py", cwd=tmp_path).returncode == 0
    unbroken = torch.load(tmp_path / "final.pt")
    (tmp_path / "final.pt").unlink()
    command = "run", "--record", "record", "--resume", "state", "--", sys.executable, "job.py"
    first = torchward(*command, cwd=tmp_path, env={"STOP": int(signal.SIGTERM)})
    assert first.returncode == 128 + signal.SIGTERM and "saved step" in first.stderr, first.stderr
    second = torchward(*command, cwd=tmp_path)
    assert second.returncode == 0, second.stderr
    assert json.loads((tmp_path / "record/report.json").read_text())["resume"]["verdict"] == "exact", second.stderr
    torch.testing.assert_close(torch.load(tmp_path / "final.pt"), unbroken, rtol=0, atol=0)
