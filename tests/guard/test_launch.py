import os

import pytest

import torchward
from tests.guard.jobs import forked
from torchward.guard.launch import BOOT_FOLDER, job_environment, unprotected
from torchward.guard.settings import Settings, turned_off
from torchward.storage import policy


def test_settings_reach_the_job_with_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    environment = job_environment(Settings("ckpt", "spill", 0.25, ("shm", "saves")), {})
    monkeypatch.chdir("/")
    monkeypatch.setattr(os, "environ", environment)
    assert policy.current() == policy.SavePolicy(str(tmp_path / "ckpt"), str(tmp_path / "spill"), 0.25)
    assert turned_off() == {"shm", "saves"}


def test_a_nested_run_replaces_the_outer_ones_settings_and_adds_no_second_boot():
    outer = job_environment(Settings(spill_dir="/spill"), {"PYTHONPATH": "lib", "HOME": "/home"})
    assert job_environment(Settings(), outer) == {"PYTHONPATH": f"{BOOT_FOLDER}{os.pathsep}lib", "HOME": "/home"}


def test_an_empty_pythonpath_does_not_become_the_current_folder():
    assert job_environment(Settings(), {"PYTHONPATH": ""})["PYTHONPATH"] == BOOT_FOLDER


@pytest.mark.parametrize(("name", "value"), [("TORCHWARD_WITHOUT", "save"), ("TORCHWARD_WAIT_FOR_SPACE", "soon")])
@forked
def test_protect_refuses_a_setting_that_makes_no_sense(name, value):
    os.environ[name] = value
    with pytest.raises(ValueError, match=f"{name}: '{value}' is not"):
        torchward.protect()


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("python -I train.py", "-I"),
        ("/opt/bin/python3.12 -uE train.py", "-E"),
        ("python -X dev -W error -S -m train", "-S"),
        ("srun python -I train.py", "-I"),
        ("env PYTHONPATH=. python train.py", "replaces PYTHONPATH"),
    ],
)
def test_a_command_that_skips_the_guard_is_named(command, reason):
    assert reason in unprotected(command.split())


@pytest.mark.parametrize(
    "command", ["python train.py -I", "python -m train -E", "python -c -S", "python -WIgnore a.py", "torchrun -S", ""]
)
def test_a_scripts_own_flags_are_not_taken_for_pythons(command):
    assert unprotected(command.split()) is None


def test_a_flag_in_a_shebang_counts(tmp_path):
    script = tmp_path / "train"
    script.write_text("#!/usr/bin/python3 -sE\n")
    script.chmod(0o755)
    assert "-E" in unprotected([str(script)])
