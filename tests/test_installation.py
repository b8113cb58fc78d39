"""torchward, installed as users install it: outside the checkout, in an environment that has no torch."""

import json
import os
import shutil
import sys

import pytest

from tests.support.processes import ROOT, SHARED, needs_shared, run


def wheel(folder):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, check=True)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    repository = folder / "repository"
    shutil.copytree(ROOT / "src", repository / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*author, "commit", "-m", "Test"]):
        run("git", *arguments, cwd=repository, check=True)
    return f"git+{repository.as_uri()}"


@pytest.fixture(scope="module", params=[wheel, git_url])
def programs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tool")
    run(sys.executable, "-m", "venv", "--without-pip", folder / "env", check=True)
    python = folder / "env" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", request.param(folder), check=True)
    assert run(python, "-c", "import torch").returncode == 1
    return python.parent


def test_job_in_another_environment_is_protected_and_its_files_are_checked(programs, tmp_path):
    def torchward(*arguments):
        return run(programs / "torchward", *arguments, cwd=tmp_path)

    job = f"""if True:
        import resource, sys, torch
        print([entry for entry in sys.path if entry.startswith({str(programs.parent)!r})])
        torch.save(torch.ones(9), "model.pt")
        resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))
        torch.save(torch.ones(99_000), "model.pt")
    """
    result = torchward("run", "--", sys.executable, "-c", job)
    assert (result.returncode, result.stdout) == (1, "[]\n")
    assert "torchward: file-too-large (certain)" in result.stderr
    assert os.path.basename(torchward("latest", ".").stdout.strip()) == "model.pt"
    assert torchward("report", "-o", "run.html").returncode == 0
    assert "file-too-large" in (tmp_path / "run.html").read_text()
    assert run(programs / "python", "-m", "torchward", "check", "model.pt", cwd=tmp_path).returncode == 0


@needs_shared
def test_founding_logs_get_their_causes_without_torch(programs):
    cases = [json.loads(line) for line in (SHARED / "logs" / "cases.jsonl").read_text().splitlines()]
    founding = {case["id"]: case["cause"] for case in cases if case["id"].startswith("founding")}
    outputs = {
        name: run(programs / "torchward", "explain", "--json", SHARED / "logs" / f"{name}.log") for name in founding
    }
    assert len(founding) == 6
    assert {name: json.loads(output.stdout)["findings"][0]["cause"] for name, output in outputs.items()} == founding
