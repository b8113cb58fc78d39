import os
import shutil
import sys
from pathlib import Path

import pytest

import torchward
from tests.guard.jobs import run_guarded
from tests.support.processes import run

PACKAGE = Path(torchward.__file__).parent
BARE_PYTHON = (getattr(sys, "_base_executable", sys.executable), "-s")
OLD_PYTHONS = sorted(Path.home().glob(".pyenv/versions/[23].[679].*/bin/python"))

# Enough of a torch for the guard to start on, and to find every protection unsupported.
FAKE_TORCH = "__version__ = '{}'\n_C = None\n"


def library(folder, **modules):
    folder.mkdir(exist_ok=True)
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    return {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}


def test_a_job_without_torch_sees_the_same_path_and_modules(tmp_path):
    source = "import sys; print(sys.path, sorted(set(sys.modules) - {'sitecustomize'}))"
    guarded = run_guarded(tmp_path, source)
    assert (guarded.stdout, guarded.stderr) == (run(sys.executable, tmp_path / "job.py").stdout, "")


def test_the_jobs_own_sitecustomize_still_runs(tmp_path):
    env = library(tmp_path / "lib", sitecustomize="OWN = True", torch=FAKE_TORCH.format("1.13.1"))
    result = run_guarded(tmp_path, "import sitecustomize, torch; print(sitecustomize.OWN)", env=env)
    assert result.stdout == "True\n"
    assert result.stderr.count("needs torch 2.1 or later, and this is 1.13.1") == 1


def test_an_error_in_the_jobs_sitecustomize_is_reported_as_usual(tmp_path):
    env = library(tmp_path / "lib", sitecustomize="import not_installed")
    assert run_guarded(tmp_path, "", env=env).stderr == run(sys.executable, tmp_path / "job.py", env=env).stderr != ""


def test_looking_torch_up_does_not_use_up_the_hook_or_mark_the_module(tmp_path):
    source = """
        import importlib.util, sys
        assert importlib.util.find_spec("torch") and "torchward" not in sys.modules
        import torch
        loader = torch.__loader__
        print("torchward.guard" in sys.modules, type(loader).__name__, torch.__spec__.loader is loader)
    """
    result = run_guarded(tmp_path, source, env=library(tmp_path / "lib", torch=FAKE_TORCH.format("1.0")))
    assert result.stdout == "True SourceFileLoader True\n"


def test_a_torch_that_the_guard_cannot_patch_still_imports_and_each_gap_is_named_once(tmp_path):
    env = library(tmp_path / "lib", torch=FAKE_TORCH.format("9.0"))
    result = run_guarded(tmp_path, "import torch; print('imported')", env=env)
    assert (result.returncode, result.stdout) == (0, "imported\n")
    assert result.stderr.count("without protection for torch.save (torch 9.0)") == 1


def test_the_guard_loads_from_another_environment_without_its_neighbours(tmp_path):
    other = tmp_path / "pipx"
    shutil.copytree(PACKAGE, other / "torchward", ignore=shutil.ignore_patterns("__pycache__"))
    (other / "neighbour.py").touch()
    (tmp_path / "torchward").mkdir()  # A folder of that name is not a copy.
    assert run(*BARE_PYTHON, "-m", "venv", "--without-pip", tmp_path / "venv").returncode == 0
    env = library(tmp_path / "lib", torch=FAKE_TORCH.format("1.0"))
    env["PYTHONPATH"] = os.pathsep.join([str(other / "torchward/guard/boot"), env["PYTHONPATH"]])
    source = (
        "import importlib.util as u, sys, torch; print(sys.modules['torchward'].__file__, u.find_spec('neighbour'))"
    )
    result = run(tmp_path / "venv/bin/python", "-c", source, env=env, cwd=tmp_path)
    assert result.stdout == f"{other / 'torchward/__init__.py'} None\n"


def test_a_job_with_its_own_torchward_loads_only_that_one(tmp_path):
    env = library(tmp_path / "lib", torch=FAKE_TORCH.format("1.0"))
    shutil.copytree(PACKAGE, tmp_path / "lib/torchward", ignore=shutil.ignore_patterns("__pycache__"))
    source = "import sys, torch; print(sys.modules['torchward.guard'].__file__)"
    assert run_guarded(tmp_path, source, env=env).stdout == f"{tmp_path / 'lib/torchward/guard/__init__.py'}\n"


@pytest.mark.parametrize("python", OLD_PYTHONS, ids=lambda path: path.parts[-3])
def test_an_old_python_says_once_that_it_is_unprotected_and_only_with_torch(tmp_path, python):
    env = library(tmp_path / "lib", torch="", sitecustomize="OWN = 1")
    assert run_guarded(tmp_path, "import json", python=[python], env=env).stderr == ""
    result = run_guarded(tmp_path, "import torch, sitecustomize; print(sitecustomize.OWN)", python=[python], env=env)
    assert (result.stdout, result.stderr.count("needs Python 3.10")) == ("1\n", 1)


def test_a_framework_that_is_the_first_to_import_torch_is_guarded(tmp_path):
    pytest.importorskip("safetensors")
    source = """
        import safetensors.torch as module
        print(hasattr(module.serialize_file, "__wrapped__"), type(module.__spec__) is type(module.os.__spec__))
    """
    result = run_guarded(tmp_path, source)
    assert (result.stdout, result.stderr) == ("True True\n", "")


def test_real_torch_is_guarded_silently_and_its_functions_are_as_they_were(tmp_path):
    source = """
        import inspect, pickle, warnings
        from torch import load, save
        import torch
        assert inspect.unwrap(save) is not save is torch.save is torch.serialization.save
        assert inspect.signature(save) == inspect.signature(inspect.unwrap(save))
        for function in (save, load, torch.export.save):
            assert pickle.loads(pickle.dumps(function)) is function
        warnings.simplefilter("ignore")
        torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("script.pt")
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            load("script.pt", weights_only=False)
        [place] = [warning.filename for warning in seen if "TorchScript archive" in str(warning.message)]
        print(place in (__file__, torch.serialization.__file__))
    """
    result = run_guarded(tmp_path, source)
    assert (result.stdout, result.stderr) == ("True\n", "")
