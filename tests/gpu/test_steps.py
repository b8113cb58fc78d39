"""The watch on steps, with losses that are on a GPU."""

from tests.gpu.test_commands import run_job

MODEL = """
model = torch.nn.Linear(8, 1, device="cuda")
batch = torch.ones(4, 8, device="cuda")
"""


def test_a_nan_loss_is_told_with_its_step_and_nothing_synchronises():
    job, _ = run_job(
        MODEL
        + """
scaler, nan = torch.amp.GradScaler(), torch.full((), torch.nan, device="cuda")
scaler.scale(model(batch).sum()).backward()
torch.cuda.set_sync_debug_mode("error")
for step in range(2, 200):
    scaler.scale(model(batch).sum() + (nan if step >= 12 else 0)).backward()
torch.cuda.set_sync_debug_mode("default")
torch.cuda.synchronize()
"""
    )
    assert (job.returncode, "without protection" in job.stderr) == (0, False), job.stderr
    assert "NaN or infinite since step 12." in job.stderr


def test_a_step_does_not_wait_for_the_gpu():
    job, _ = run_job(
        MODEL
        + """
model(batch).sum().backward()
torch.cuda.synchronize()
torch.cuda._sleep(10_000_000_000)
for _ in range(20):
    model(batch).sum().backward()
assert not torch.cuda.current_stream().query()
"""
    )
    assert job.returncode == 0, job.stderr


def test_a_step_can_be_captured_in_a_graph_while_the_guards_thread_runs():
    job, _ = run_job(
        MODEL
        + """
side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(3):
        model(batch).sum().backward()
torch.cuda.current_stream().wait_stream(side)
model.zero_grad()
with torch.cuda.graph(graph):
    model(batch).sum().backward()
    time.sleep(2.5)
graph.replay()
assert model.bias.grad.item() == 4
"""
    )
    assert (job.returncode, "without protection" in job.stderr) == (0, False), job.stderr


def test_a_wait_for_a_kernel_is_a_hang_but_a_loop_of_such_waits_is_not(monkeypatch):
    monkeypatch.setenv("TORCHWARD_HANG_TIMEOUT", "8s")
    job, _ = run_job(
        MODEL
        + """
end = time.monotonic() + 20
while time.monotonic() < end:
    torch.cuda._sleep(500_000_000); batch.sum().item()
print("validated", flush=True)
torch.cuda._sleep(100_000_000_000); batch.sum().item()
"""
    )
    assert (job.returncode, job.stdout) == (143, "validated\n"), job.stderr
    assert "hang (certain)" in job.stderr
