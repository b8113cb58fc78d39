"""Where the record goes in a container that is replaced after a failure."""

import sys

import pytest

from tests.support.processes import TORCHWARD


@pytest.fixture
def pod(tmp_path, mounts):
    """Runs `torchward` in a new container, with an empty home folder and the volumes `data` and `work`."""
    for volume in ("data", "work"):
        (mounts.tmpfs(tmp_path / volume, "size=4m") / "inner").mkdir()
    (tmp_path / "home").mkdir()

    def run(*arguments, kubernetes=True):
        mounts.tmpfs(tmp_path / "home", "size=4m")
        env = {"XDG_STATE_HOME": tmp_path / "home"} | ({"KUBERNETES_SERVICE_HOST": "127.0.0.1"} if kubernetes else {})
        return mounts.run(*TORCHWARD, *arguments, env=env, cwd=tmp_path / "home")

    run.volumes_with_records = lambda: [path.parent.name for path in mounts.outside(tmp_path).glob("*/.torchward-runs")]
    return run


@pytest.mark.parametrize(
    ("arguments", "volumes"),
    [
        (["--data", "../data/inner", "--output=../work/new"], ["work"]),
        (["cd ../data/inner && train"], ["data"]),
        (["--images", "../data"], []),
    ],
)
def test_the_record_goes_to_a_volume_but_never_into_a_folder_that_the_script_may_list(pod, arguments, volumes):
    assert pod("run", "--", "true", *arguments).returncode == 0
    assert pod.volumes_with_records() == volumes


def test_the_top_of_a_checkpoint_folder_is_used_only_if_the_script_already_finds_another_folder_there(
    pod, mounts, tmp_path
):
    assert pod("run", "--checkpoint-dir", "../work", "--", "true").returncode == 0
    assert pod.volumes_with_records() == []
    mounts.outside(tmp_path / "work/lost+found").mkdir()
    assert pod("run", "--checkpoint-dir", "../work", "--", "true").returncode == 0
    assert pod.volumes_with_records() == ["work"]


def test_outside_a_pod_no_volume_is_touched(pod):
    assert pod("run", "--", "true", "--output=../work/new", kubernetes=False).returncode == 0
    assert pod.volumes_with_records() == []


@pytest.mark.slow
def test_the_record_follows_a_save_to_a_volume_and_a_new_container_finds_it(pod):
    job = "import torch\ntorch.save(1, '/'.join(['..', 'work', 'inner', 'a.pt']))"
    assert pod("run", "--", sys.executable, "-c", f"{job}\nexit(7)").returncode == 7
    assert pod.volumes_with_records() == ["work"]
    assert '"exit_code": 7' in pod("report", "--json").stdout
