"""The first fix follows the platform and the library that the log shows."""

import pytest

from tests.diagnosis.reading import diagnosis_of

BUS_ERROR = "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error."
GPU_FULL = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
SEGMENT = "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888)"
TRUNCATED = "RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory"


def raised(error, *frames):
    lines = [f'  File "{path}", line 1, in {function}' for path, function in map(str.split, frames)]
    return "\n".join(["Traceback (most recent call last):", *lines, error])


def first_fix(log):
    fix = diagnosis_of(log).findings[0].fixes[0]
    return f"{fix.text} {fix.command}"


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (BUS_ERROR, "--shm-size="),
        (raised(BUS_ERROR, "/opt/ml/code/fit.py main"), "lower num_workers"),
        (f"The replica workerpool0-0 exited. Pulling docker image\n{BUS_ERROR}", "lower num_workers"),
        (raised(BUS_ERROR, "/x/transformers/trainer.py is_sagemaker_mp_enabled"), "--shm-size="),
        (SEGMENT, "NCCL_SHM_DISABLE=1"),
        (f"{SEGMENT}, error: No space left on device (28)", "--shm-size="),
        ("RuntimeError: MPS backend out of memory (MPS allocated: 8 GB)", "PYTORCH_MPS_HIGH_WATERMARK_RATIO=0.0"),
        (raised(GPU_FULL, "/x/vllm/v1/worker/gpu_worker.py execute_model"), "Lower vLLM's gpu_memory_utilization"),
        (raised(GPU_FULL, "/x/vllm/v1/worker/gpu_worker.py load_model"), "weights alone"),
        ("ValueError: No available memory for the cache blocks.", "Raise vLLM's gpu_memory_utilization"),
        (
            "ValueError: Free memory on device cuda:0 (20.0/40.0 GiB) on startup is less than desired GPU memory "
            "utilization (0.9, 36.0 GiB).",
            "--gpu-memory-utilization 0.49",
        ),
        (
            "ValueError: 16 GiB KV cache is needed, which is larger than the available KV cache memory (5 GiB). Based "
            "on the available memory, the estimated maximum model length is 41280.",
            "--max-model-len 41280",
        ),
        (GPU_FULL, "Lower the batch size"),
        ("RuntimeError: CUDA error: out of memory", "nvidia-smi"),
        (raised(GPU_FULL, "/x/torch/serialization.py _load"), 'map_location="cpu"'),
        (
            raised("RuntimeError: CUDA error: out of memory", "/x/deepspeed/runtime/zero/stage3.py pin_memory"),
            '"pin_memory": false',
        ),
        ("Loading extension module cpu_adam...\n[ERROR] ['python'] exits with return code = -9", "offload_optimizer"),
        (raised("MemoryError", "/opt/ml/code/fit.py main"), "instance_type"),
        ("slurmstepd: error: Detected 1 oom_kill event in StepId=7.0", "#SBATCH --mem="),
        ("RuntimeError: CUDA error: uncorrectable ECC error encountered", "another GPU"),
        ("OSError: [Errno 28] No space left on device: '/home/a/.cache/huggingface/hub/x'", "HF_HOME"),
        ("OSError: [Errno 28] No space left on device: '/tmp/tmpa1b2c3d4/x'", "TMPDIR"),
        ("OSError: [Errno 28] No space left on device: '/tmp/run/a.pt'", "df -h /tmp/run"),
        (f"Resuming from ckpt/last.pt\n{TRUNCATED}", "torchward latest ckpt"),
        (f"Loading weights from models/resnet50.pth\n{TRUNCATED}", "fetch it again"),
    ],
)
def test_the_first_fix_is_the_one_for_this_log(log, expected):
    assert expected in first_fix(log)


def test_the_lines_that_allow_numpy_let_torch_load_arrays_and_numbers(tmp_path):
    torch, numpy = pytest.importorskip("torch", "2.6"), pytest.importorskip("numpy")
    torch.save({"array": numpy.ones(2, "float32"), "number": numpy.float64(3)}, tmp_path / "a.pt")
    with pytest.raises(Exception, match="Weights only load failed") as caught:
        torch.load(tmp_path / "a.pt")
    allowed = torch.serialization.get_safe_globals()
    try:
        exec(diagnosis_of(f"UnpicklingError: {caught.value}").findings[0].fixes[0].command, {"torch": torch})
        assert torch.load(tmp_path / "a.pt")["number"] == 3
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(allowed)


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        (
            'Fatal Python error: Bus error\n\n  File "/Users/a/fit.py", line 3',
            "native-crash",
        ),
        ("fit.sh: line 2:  4120 Bus error: 10           python fit.py", "native-crash"),
        ("zsh: bus error  python fit.py", "native-crash"),
        ("fit.sh: line 2:  4120 Bus error               (core dumped) python fit.py", "shm-exhausted"),
        ("wandb.errors.CommError: permission denied (<Response [403]>)", "access-denied"),
        ("wandb: ERROR Error while calling W&B API: permission denied (<Response [403]>)", "access-denied"),
        ("OSError: [Errno 116] Stale file handle: '/home/a/.triton/cache/AB/kernel.json'", "compile-cache"),
        (raised("OSError: [Errno 116] Stale file handle", "/x/triton/compiler/compiler.py compile"), "compile-cache"),
        (raised("OSError: [Errno 116] Stale file handle", "/x/torch/serialization.py save"), "storage-io-error"),
    ],
)
def test_the_same_words_have_another_cause_on_a_mac_from_a_server_or_in_a_cache(log, cause):
    assert diagnosis_of(log).findings[0].cause == cause
