"""`make test-old-torch` runs these on a torch that is really too old. On a newer one, they only change its number."""

import sys

import pytest
import torch

import torchward
from tests.support.processes import torchward as command


def test_checkpoints_refuse_an_old_torch_before_they_make_a_folder(tmp_path, monkeypatch):
    if torch.__version__ >= "2.4":
        monkeypatch.setattr(torch, "__version__", "2.3.1+cu121")
    with pytest.raises(RuntimeError, match=r"Checkpoints needs torch 2\.4 or later, and this is torch 2\.[123]\."):
        torchward.Checkpoints(tmp_path / "ckpt")
    assert not (tmp_path / "ckpt").exists()


def test_resume_refuses_an_old_torch_before_the_script_goes_on(tmp_path):
    if torch.__version__ >= "2.4":
        (tmp_path / "torch.py").write_text("__version__, autograd = '2.3.1', None")
    (tmp_path / "train.py").write_text("import torch\nprint('trained')")
    job = command("run", "--resume", "state", "--", sys.executable, "train.py", cwd=tmp_path)
    assert (job.returncode, job.stdout) == (125, "")
    assert "--resume needs torch 2.4 or later, and this is torch 2." in job.stderr
