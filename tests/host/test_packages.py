import importlib.metadata
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.host.trees import write_tree
from torchward.host.packages import environment_of, installed, release


def test_every_kind_of_installation_is_read(tmp_path):
    names = ["numpy-1.22.4.dist-info", "Matplotlib-3.2.1-py3.7.egg-info", "torch-2.1.0+cu118.dist-info", "torch"]
    write_tree(tmp_path, dict.fromkeys((f"{name}/x" for name in names), ""))
    assert installed([str(tmp_path), "/no/such/folder", "/eggs/six-1.16.0-py3.6.egg"]) == {
        "numpy": "1.22.4",
        "matplotlib": "3.2.1",
        "torch": "2.1.0+cu118",
        "six": "1.16.0",
    }


def test_the_first_on_the_path_wins_and_within_a_folder_the_last_installed(tmp_path):
    names = [
        "a/numpy-1.26.0.dist-info",
        "a/numpy-1.24.0.dist-info",
        "a/numpy-1.21.0.dist-info",
        "b/numpy-1.9.dist-info",
    ]
    for name, time in zip(names, (1, 3, 2, 9), strict=True):
        (tmp_path / name).mkdir(parents=True)
        os.utime(tmp_path / name, (time, time))
    assert installed([str(tmp_path / "a"), str(tmp_path / "b")]) == {"numpy": "1.24.0"}


def test_this_environment_is_read_as_importlib_reads_it():
    assert installed(sys.path)["click"] == importlib.metadata.version("click")


@given(st.lists(st.integers(0, 999), min_size=1, max_size=4), st.sampled_from(["", "rc1", ".dev0", ".post1", "+cpu"]))
def test_a_release_is_the_numbers_that_a_version_starts_with(numbers, suffix):
    assert release(".".join(map(str, numbers)) + suffix) == tuple(numbers)


@pytest.fixture
def conda(tmp_path, monkeypatch):
    write_tree(tmp_path, {"lib/python3.10/site-packages/numpy-1.22.4.dist-info/x": ""})
    (tmp_path / "lib/python3.1").symlink_to("python3.10")
    for name in ("python", "torchrun", "bash"):
        write_tree(tmp_path, {f"bin/{name}": ""})
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path


@pytest.mark.parametrize("program", ["python", "torchrun"])
def test_a_commands_environment_is_found_without_running_it(conda, program):
    environment = environment_of(program)
    assert (environment.version, environment.packages["numpy"]) == ((3, 10), "1.22.4")


def test_pythonpath_comes_before_the_environment(conda, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", write_tree(conda / "extra", {"numpy-2.0.0.dist-info/x": ""}))
    assert environment_of("python").packages["numpy"] == "2.0.0"


def test_nothing_is_guessed_of_a_script_or_of_a_prefix_with_two_pythons(conda):
    assert environment_of("bash") is None
    (conda / "lib/python3.12").mkdir()
    assert environment_of("python") is None
