import sys

import pytest

import torchward
from tests.support.processes import ROOT, run
from tests.support.processes import torchward as command


def test_every_public_name_is_there():
    assert all(callable(getattr(torchward, name)) for name in torchward.__all__)
    assert not hasattr(torchward, "no_such_name")


def test_import_and_the_light_functions_bring_no_torch():
    code = "import sys, torchward as t; t.explain, t.check, t.latest, t.SaveError; print('torch' in sys.modules)"
    assert run(sys.executable, "-c", code).stdout == "False\n"


def test_help_lists_every_command():
    listed = [line.split()[0] for line in command("--help").stdout.partition("Commands:\n")[2].splitlines()]
    assert " ".join(sorted(listed)) == "causes check doctor drill explain latest repair report run runs"


@pytest.mark.parametrize("arguments", [["no-such"], ["--no-such"], ["check"], ["explain", "no\nsuch\x1b.log"]])
def test_bad_usage_gets_one_line(arguments):
    result = command(*arguments)
    assert (result.returncode, result.stderr.count("\n"), "\x1b" in result.stderr) == (2, 1, False)


@pytest.mark.slow
def test_demo_shows_an_exact_resume_and_a_checkpoint_lost_and_then_kept():
    result = run(sys.executable, ROOT / "examples" / "demo.py")
    assert result.returncode == 0
    assert "replayed steps match the first run exactly" in result.stderr
    assert "ended with the same weights" in result.stdout
    assert "Without torchward: the checkpoint was lost" in result.stdout
    assert "torchward: file-too-large (certain)" in result.stderr
