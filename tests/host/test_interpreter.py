import os
import sys
from pathlib import Path

import psutil
import pytest

from tests.host.trees import write_tree
from torchward.host import interpreter
from torchward.host.interpreter import UnusablePython, query_python

OLD_PYTHONS = sorted(Path.home().glob(".pyenv/versions/3.[6-9].*/bin/python"))


def program(tmp_path, script):
    path = tmp_path / "python"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize("python", [sys.executable, *map(str, OLD_PYTHONS)])
def test_a_python_answers_without_importing_or_leaving_anything(python, tmp_path, monkeypatch):
    trap = "raise SystemExit('imported')"
    write_tree(tmp_path, {"tempfile.py": trap, "lïb/numpy/__init__.py": trap, "lïb/numpy-1.19.5.dist-info/x": ""})
    before = sorted(tmp_path.rglob("*"))
    monkeypatch.chdir(tmp_path)
    for name, value in {"PYTHONPATH": tmp_path / "lïb", "TMPDIR": tmp_path, "LC_ALL": "C"}.items():
        monkeypatch.setenv(name, str(value))
    answer = query_python(python, timeout=120)
    assert (answer.environment.packages["numpy"], answer.temp_dir) == ("1.19.5", str(tmp_path))
    assert sorted(tmp_path.rglob("*")) == before


def test_a_wrappers_banner_does_not_hide_the_answer(tmp_path):
    wrapper = program(tmp_path, f'printf "Loading module \\377..."; {sys.executable} "$@"; echo bye >&2')
    assert query_python(wrapper, timeout=120).environment.version == sys.version_info[:3]


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit 0", "is not a working Python$"),
        ("echo one; echo 'no such option' >&2; exit 2", "it said: no such option$"),
        ("exec yes", "is not a working Python"),
        ("echo 'torchward:((3, 9, 1), [oops)'", "is not a working Python"),
        ("""echo "torchward:((2, 7, 18), [], None, None)" """, "is Python 2.7; doctor needs 3.6 or later"),
    ],
)
def test_what_is_no_python_gets_one_line(tmp_path, script, message):
    with pytest.raises(UnusablePython, match=message) as raised:
        query_python(program(tmp_path, script), timeout=120)
    assert "\n" not in str(raised.value)


def test_a_shell_that_is_named_by_mistake_runs_none_of_the_question(tmp_path, monkeypatch):
    Path(program(tmp_path, f"echo > {tmp_path}/ran")).rename(tmp_path / "import")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with pytest.raises(UnusablePython):
        query_python("bash", timeout=120)
    assert not (tmp_path / "ran").exists()


def test_without_torch_of_our_own_the_python_on_the_path_is_the_jobs(tmp_path, monkeypatch):
    wrapper = program(tmp_path, f'exec {sys.executable} "$@"')
    monkeypatch.setenv("PATH", str(tmp_path))
    assert interpreter.query_default_python().environment.python == sys.executable
    monkeypatch.setattr(interpreter, "find_spec", lambda name: None)
    assert interpreter.query_default_python().environment.python == wrapper


def test_a_program_that_hangs_is_ended_with_its_children(tmp_path):
    os.mkfifo(tmp_path / "never")
    with pytest.raises(UnusablePython, match="no answer in 1 second"):
        query_python(program(tmp_path, f"cat {tmp_path}/never & wait"), timeout=1)
    left = [p for p in psutil.process_iter(["cmdline"]) if f"{tmp_path}/never" in (p.info["cmdline"] or ())]
    psutil.wait_procs(left, timeout=10)
    assert not [p for p in left if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
