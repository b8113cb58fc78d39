"""Faults of the installation and of remote services: real ones, and the fixes that their messages lead to."""

import ctypes
import http.server
import json
import platform
import shutil
import subprocess
import sys
import threading
import urllib.request

import pytest
import torch

import torchward
from tests.causes.examples import EXAMPLES
from tests.diagnosis.reading import answer, diagnosis_of, training
from tests.diagnosis.shapes import EPILOGUE
from tests.support import processes
from torchward.findings import as_text

needs_compiler = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs cc on Linux")


def cause_of(call, *arguments):
    with pytest.raises(Exception) as caught:
        call(*arguments)
    return torchward.explain(caught.value)[0].cause


def shared_library(folder, name, source, *options):
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", folder / f"lib{name}.so", f"-L{folder}", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return str(folder / f"lib{name}.so")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_gpu_that_is_not_there():
    assert cause_of(torch.zeros(1).cuda) == cause_of(torch.cuda.set_device, 0) == "no-usable-gpu"


@needs_compiler
def test_a_library_that_was_removed_and_one_that_lacks_a_symbol(tmp_path):
    shared_library(tmp_path, "base", "int base(void) { return 1; }")
    source = "int base(void); int (*use)(void) = base;"
    extension = shared_library(tmp_path, "extension", source, "-lbase", f"-Wl,-rpath,{tmp_path}")
    shared_library(tmp_path, "base", "int renamed(void) { return 1; }")
    assert cause_of(ctypes.CDLL, extension) == "binary-mismatch"
    (tmp_path / "libbase.so").unlink()
    assert cause_of(ctypes.CDLL, extension) == "missing-library"


@pytest.mark.skipif(sys.platform != "linux", reason="the message is glibc's")
def test_a_kernel_in_the_cache_that_was_cut_short(tmp_path):
    (kernel := tmp_path / "torchinductor_ada" / "kernel.so").parent.mkdir()
    kernel.write_bytes(b"\x7fELF")
    assert cause_of(ctypes.CDLL, str(kernel)) == "compile-cache"


def test_building_an_extension_without_ninja(monkeypatch, tmp_path):
    from torch.utils.cpp_extension import verify_ninja_availability

    monkeypatch.setenv("PATH", str(tmp_path))
    assert cause_of(verify_ninja_availability) == "build-toolchain"


class AnswersWithThePath(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(int(self.path[1:]))


def test_a_server_that_refuses_or_limits_requests():
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with http.server.HTTPServer(("127.0.0.1", 0), AnswersWithThePath) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{status}" for status in (401, 403, 429, 503)]
        found = [cause_of(direct.open, url) for url in urls]
        server.shutdown()
    assert found == ["access-denied", "access-denied", "download-failed", "download-failed"]


def test_gradients_that_are_nan():
    weight = torch.ones(1, requires_grad=True)
    (weight * torch.nan).backward()
    assert cause_of(torch.nn.utils.clip_grad_norm_, [weight], 1.0, 2.0, True) == "non-finite-loss"


CRASHES = """
import ctypes, faulthandler, mmap, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
def undefined_instruction():
    code = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(bytes([0x0F, 0x0B]))
    ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()
def read_null():
    ctypes.string_at(0)
"""


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="runs x86-64 machine code")
@pytest.mark.parametrize(
    ("call", "cause", "shown"),
    [
        ("faulthandler.enable(); read_null()", "native-crash", "job.py:9, in read_null."),
        ("read_null()", "native-crash", "SIGSEGV"),
        ("faulthandler.enable(); undefined_instruction()", "illegal-instruction", "job.py:7, in undefined_instruction"),
    ],
)
def test_a_crash_under_run_has_a_finding_with_its_stack(tmp_path, call, cause, shown):
    (tmp_path / "job.py").write_text(CRASHES + call)
    processes.torchward("run", "--record", tmp_path / "record", "--", sys.executable, tmp_path / "job.py")
    first = json.loads(processes.torchward("report", tmp_path / "record", "--json").stdout)["findings"][0]
    assert first["cause"] == cause and shown in json.dumps(first)


@pytest.mark.parametrize(
    ("cause", "words", "expected"),
    [
        ("driver-mismatch", "version 11040", ["CUDA up to 11.4", "--torch-backend=cu118", "series 525 or later"]),
        ("gpu-unsupported", "RTX 5090", ["capability 12.0", "sm_86 sm_90", "--torch-backend=cu1"]),
        ("gpu-unsupported", "gfx1031", ["HSA_OVERRIDE_GFX_VERSION=10.3.0"]),
        ("binary-mismatch", "Version=12.6", ["--torch-backend=cu126"]),
        ("binary-mismatch", "flash_attn_2_cuda", ["--no-binary flash-attn flash-attn"]),
        ("missing-library", "libGL", ["apt-get install libgl1", "opencv-python-headless"]),
        ("build-toolchain", "Python.h", ["python3.10-dev"]),
        ("build-toolchain", "(12.4)", ["cuda-11.8.0 cuda-toolkit", "--torch-backend=cu126"]),
        ("compile-cache", "file too short", ["rm -r /tmp/torchinductor_ada\n"]),
        ("access-denied", "ada/net", ["the page of ada/net"]),
        ("device-assert", "srcIndex", ["was: srcIndex < srcSelectDimSize", "wrong line", "CUDA_LAUNCH_BLOCKING=1"]),
        ("native-crash", "decord", ["video_reader.py:57, in __init__, called from fit.py:9", "a call of decord"]),
    ],
)
def test_a_finding_uses_the_versions_and_names_in_the_log(cause, words, expected):
    text = as_text(diagnosis_of(next(log for log in EXAMPLES[cause] if words in log)).findings[0])
    assert [part for part in expected if part not in text] == []


def test_harmless_warnings_at_the_start_change_no_answer_and_add_no_finding():
    noise = "".join(f"{log}\n" for log in EXAMPLES["none"] if "dlerror" in log or "image Python extension" in log)
    assert diagnosis_of(noise + training(3)).findings == ()
    assert [cause for cause, (log, *_) in EXAMPLES.items() if answer(noise + log) != cause] == []


def test_a_long_log_shows_the_step_at_which_the_loss_became_nan_for_good():
    def diverged(steps):
        return "".join(f"step {step} loss nan\n" for step in steps)

    log = training(3000) + diverged([3000]) + training(3000) + diverged(range(6001, 7000))
    assert diagnosis_of(log + EPILOGUE).findings[0].evidence[0].text == "step 6001 loss nan"
    assert answer(log + training(3000) + EPILOGUE) == "none"
