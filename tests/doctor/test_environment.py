"""The checks of torch and its packages: on really broken environments, and on the facts of machines with GPUs."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.doctor.test_checkup import HEALTHY, folder, python
from tests.support.processes import torchward
from torchward.causes import compatibility
from torchward.doctor.checkup import run_checks
from torchward.doctor.facts.caches import Cache
from torchward.doctor.facts.environment import Driver, EnvironmentFacts, Trial
from torchward.doctor.facts.job import Job
from torchward.doctor.facts.toolchain import Toolchain
from torchward.findings import as_text


def doctor(folder, packages=None, **env):
    """Run doctor with these packages, given as name-version and source, ahead of the installed ones."""
    for name, source in (packages or {}).items():
        (folder / f"{name}.dist-info").mkdir()
        (folder / f"{name.partition('-')[0]}.py").write_text(source)
    result = torchward("doctor", "--json", cwd=folder, env={"PYTHONPATH": str(folder), **env})
    report = json.loads(result.stdout)
    report["errors"] = [finding for finding in report["findings"] if finding["severity"] == "error"]
    report["status"] = {check["name"]: check["status"] for check in report["checks"]}
    assert result.returncode == bool(report["errors"])
    return report


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import ctypes; ctypes.string_at(0)", "native-crash"),
        ("import signal; signal.raise_signal(signal.SIGILL)", "illegal-instruction"),
        ("import ctypes; ctypes.CDLL('libcudnn.so.99')", "missing-library"),
    ],
)
def test_a_torch_that_cannot_be_imported_is_an_error_with_its_cause(tmp_path, source, cause):
    report = doctor(tmp_path, {"torch-2.7.1": source})
    assert [finding["cause"] for finding in report["errors"]] == [cause]
    assert sum("uv pip install" in (fix["command"] or "") for fix in report["errors"][0]["fixes"]) <= 1
    assert "`import torch`" in report["errors"][0]["summary"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["torch-2.7.1.dist-info", "torch.py"]


def test_an_interpreter_without_torch_gets_no_error(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    result = torchward("doctor", "--python", tmp_path / "env/bin/python", cwd=tmp_path, env={"PYTHONPATH": ""})
    assert result.returncode == 0
    assert "not installed for" in result.stdout


@pytest.mark.slow
def test_a_crashing_package_does_not_hide_the_others_or_a_missing_compiler(tmp_path):
    packages = {
        "torchvision-0.21.0": "import torch; torch.library.register_fake('torchvision::nms')(print)",
        "torchaudio-2.6.0": "import ctypes; ctypes.string_at(0)",
    }
    (tmp_path / "file").touch()
    report = doctor(tmp_path, packages, CXX="/no/such/g++", TORCH_EXTENSIONS_DIR=str(tmp_path / "file/cache"))
    vision, audio = report["errors"]
    assert (vision["cause"], audio["cause"]) == ("binary-mismatch", "native-crash")
    assert "--reinstall-package=torchvision" in vision["fixes"][0]["command"]
    statuses = [report["status"][name] for name in ("torch", "with-numpy", "openmp", "compiler", "compile-cache")]
    assert statuses == ["ok", "ok", "ok", "warning", "warning"]


ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
TOOLS = Toolchain("g++", "", "/usr/bin/gcc", "/usr/include/python3.11", True)


def failure(line):
    return Trial(error=f'Traceback (most recent call last):\n  File "<string>", line 9, in _devices\n{line}\n')


def machine(version="2.13.0", cuda="13.0", hip=None, driver="580.65", capability=90, trials=None, **facts):
    gpu = {"device": "cuda:0", "name": "a GPU", "capability": capability}
    trials = {
        "torch": Trial({"version": version, "cuda": cuda, "hip": hip, "triton": "3.7.1"}),
        "cpu": Trial(1.0),
        "devices": Trial({"devices": [gpu] if cuda or hip else [], "architectures": ARCHITECTURES}),
        "operation cuda:0": Trial(1.0),
        "openmp": Trial(["/env/torch/lib/libgomp.so.1", "/env/scikit_learn.libs/libgomp-a34b3233.so.1.0.0"]),
        **(trials or {}),
    }
    driver = Driver(driver, (("a GPU", capability),)) if isinstance(driver, str) else driver
    return EnvironmentFacts(trials, driver, **{"toolchain": TOOLS, **facts})


def findings(facts, **packages):
    return run_checks(Job(frozenset(), "/data/ckpt"), replace(HEALTHY, python=python(**packages)), facts).findings


NO_DRIVER = {"devices": failure("RuntimeError: Found no NVIDIA driver on your system.")}
NO_GPU = {"devices": failure("RuntimeError: No CUDA GPUs are available")}
OLD_DRIVER = {"devices": failure("RuntimeError: The NVIDIA driver on your system is too old (found version 12020).")}
NO_KERNEL = {"operation cuda:0": failure("RuntimeError: CUDA error: no kernel image is available for execution")}


@pytest.mark.parametrize(
    "facts",
    [
        machine(),
        machine(driver="535.104"),  # With NVIDIA's forward compatibility package.
        machine(version="2.40.0", cuda="19.1", capability=250),
        machine(cuda=None, driver=None),
        machine(driver=None, trials=NO_DRIVER),
        machine(trials=NO_GPU, variables={"CUDA_VISIBLE_DEVICES": ""}),
        machine(cuda=None, hip="7.2", driver=None, amd_device_usable=True),
        machine(driver=Driver(error="NVIDIA-SMI has failed"), trials=NO_DRIVER),
        machine(toolchain=replace(TOOLS, nvcc="13.2"), caches=(Cache("HF_HOME", False, folder(type="nfs")),)),
    ],
)
def test_a_sound_environment_has_no_finding(facts):
    assert findings(facts) == []


@pytest.mark.parametrize(
    ("facts", "verdict", "words"),
    [
        (
            machine(driver="535.104", trials=OLD_DRIVER),
            "error driver-mismatch",
            'cu126 --reinstall-package=torch "torch==2.13.0"',
        ),
        (
            machine(driver="470.82", capability=80, trials=OLD_DRIVER),
            "error driver-mismatch",
            "torch 2.7.1 for CUDA 11.8",
        ),
        (machine(version="2.40.0", cuda="19.1", trials=OLD_DRIVER), "error driver-mismatch", "does not have CUDA 19.1"),
        (machine(capability=61, trials=NO_KERNEL), "error gpu-unsupported", "torch 2.13.0 for CUDA 12.6"),
        (machine(capability=250, trials=NO_KERNEL), "error gpu-unsupported", "No build up to torch 2.13.0 is known"),
        (machine(cuda=None), "warning no-usable-gpu", "--torch-backend=cu130"),
        (machine(trials=NO_GPU, variables={"CUDA_VISIBLE_DEVICES": "7"}), "error no-usable-gpu", "=7 selects no GPU"),
        (machine(driver=None, trials=NO_DRIVER, nvidia_on_bus=True), "warning no-usable-gpu", "no driver for it"),
        (
            machine(driver=Driver(error="Failed to initialize NVML: Driver/library version mismatch"), trials=NO_GPU),
            "error driver-mismatch",
            "nvidia-smi fails",
        ),
        (
            machine(cuda=None, hip="7.2", driver=None, trials=NO_GPU, amd_device_usable=False),
            "error no-usable-gpu",
            "render",
        ),
        (
            machine(trials={"operation cuda:0": failure("RuntimeError: CUDA error: out of memory")}),
            "error gpu-oom",
            "cuda:0",
        ),
        (machine(trials={"devices": Trial(timed_out=True)}), "warning hang", "did not finish"),
        (
            machine(trials={"openmp": Trial(["/a/libiomp5.so", "/b/libomp.so"])}),
            "warning duplicate-openmp",
            "/b/libomp.so",
        ),
        (machine(toolchain=replace(TOOLS, nvcc="11.8")), "warning build-toolchain", "cuda-version=13.0"),
        (machine(cuda="11.8", toolchain=replace(TOOLS, nvcc="12.4")), "warning build-toolchain", "label/cuda-11.8.0"),
        (machine(trials=NO_DRIVER), "warning no-usable-gpu", "libcuda.so.1"),
        (
            machine(trials={"package torchvision": failure("ModuleNotFoundError: No module named 'PIL'")}),
            "error missing-library",
            "pip check",
        ),
        (machine(toolchain=replace(TOOLS, has_python_h=False)), "warning build-toolchain", "python3.11-dev"),
        (
            machine(caches=(Cache("TRITON_CACHE_DIR", True, folder(type="nfs4")),)),
            "warning compile-cache",
            "export TRITON",
        ),
        (machine(caches=(Cache("HF_HOME", False, folder(free=10**6)),)), "warning disk-full", "HF_HOME"),
        (machine(trials={"package triton": Trial()}), "warning binary-mismatch", "triton==3.7.1"),
        (
            machine(version="2.2.2", trials={"package numpy": failure("RuntimeError: Numpy is not available")}),
            "error binary-mismatch",
            "numpy<2",
        ),
        (
            machine(version="2.6.0", trials={"package torchvision": failure("OSError: x")}),
            "error binary-mismatch",
            "torchvision==0.21.*",
        ),
        (
            machine(version="2.40.0", trials={"package torchvision": failure("OSError: x")}),
            "error binary-mismatch",
            "table ends at",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_gets_its_cause_and_a_specific_fix(facts, verdict, words):
    (finding,) = findings(facts, triton="3.2.0", numpy="2.1.0")
    assert f"{finding.severity} {finding.cause}" == verdict
    assert words in as_text(finding)
    assert "torchward doctor" not in as_text(finding)


@pytest.mark.parametrize(
    ("architectures", "capability", "runs"),
    [(["sm_80"], 89, True), (["sm_86"], 80, False), (["sm_90a"], 120, False), (["compute_90"], 120, True)],
)
def test_machine_code_runs_within_its_major_version_and_ptx_on_later_ones(architectures, capability, runs):
    assert compatibility.has_kernels(architectures, capability) == runs


@given(st.text() | st.from_regex(r"[0-3]\.\d\d?(\.\d)?(\+cu1\d\d)?", fullmatch=True), st.integers(9, 15))
def test_any_version_text_gives_a_build_that_the_driver_runs_and_a_plain_command(version, driver_cuda):
    build = compatibility.choose_build(version, driver_cuda=driver_cuda)
    assert (build is None) == (driver_cuda < 11)
    assert build is None or compatibility.numbers(build.cuda)[0] <= driver_cuda
    assert not set(compatibility.install_command(version, "cpu", ["torchvision"])) & set("$`'\n\\")
