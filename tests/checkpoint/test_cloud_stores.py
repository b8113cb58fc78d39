"""Google's and Azure's stores, on stand-ins. S3 is in `test_object_storage.py`."""

import errno
import os

import pytest
import torch

import torchward
import torchward.checkpoint.distributed.shard_loading
import torchward.checkpoint.distributed.shard_saving
from tests.checkpoint.test_checkpoints import count_to
from tests.guard.frameworks.kills import launch
from tests.guard.jobs import dies_in_child, forked, kill_self
from tests.support import cloud
from torchward.storage import remote


@pytest.mark.parametrize("kind", [cloud.Zonal, cloud.DataLake])
@forked
def test_real_folders_are_pruned_and_set_aside(tmp_path, kind):
    def job():
        count_to(f"{url}/run", 3, 1, keep=2)
        if torch.distributed.get_rank() == 0:
            os.truncate(run / "step-00000003/__0_0.distcp", 10)
        assert count_to(f"{url}/run", 5, 2, keep=2) == 5

    url, run = cloud.serve(kind, tmp_path), tmp_path / "bucket/run"
    (run / "step-00000000").mkdir(parents=True)  # As a kill leaves it, after the last file has gone.
    assert not launch(job, ranks=2)
    assert sorted(os.listdir(run)) == [".step-00000003.set-aside", "step-00000004", "step-00000005"]


@forked
def test_pruning_ends_even_if_a_folder_cannot_be_removed(tmp_path):
    cloud.DataLake.rm_file = cloud.Google.rm_file
    url = cloud.serve(cloud.DataLake, tmp_path)
    assert not launch(lambda: count_to(url, 4, 1, keep=1), ranks=2)
    assert {path.parent.name for path in tmp_path.glob("bucket/*/*")} == {"step-00000004"}


@pytest.mark.parametrize("kind", [cloud.Google, cloud.Zonal])
@forked
def test_a_failed_upload_leaves_the_old_object_and_shows_no_new_one(tmp_path, kind):
    def upload(name, end):
        with remote.upload(f"{url}/{name}") as file:
            file.write(b"half")
            end()

    url = cloud.serve(kind, tmp_path)
    for value in (1, 2):
        torchward.save(value, f"{url}/old.pt")
    for name in ("old.pt", "new.pt"):
        with pytest.raises(ZeroDivisionError):
            upload(name, lambda: 1 / 0)
        assert os.listdir(tmp_path / "bucket") == ["old.pt"]
    for name in ("old.pt", "new.pt"):
        dies_in_child(lambda name=name: upload(name, kill_self))
    for path in (tmp_path / "bucket").iterdir():
        os.utime(path, (1, 1))
    with torchward.Checkpoints(url):  # It clears what the kills left.
        pass
    assert (os.listdir(tmp_path / "bucket"), torchward.load(f"{url}/old.pt")) == (["old.pt"], 2)


@pytest.mark.parametrize(
    ("error", "code"),
    [
        (OSError("Forbidden: b/bucket/o\nada does not have storage.objects.create access"), errno.EACCES),
        (type("HttpError", (Exception,), {"code": 401})("Anonymous caller"), errno.EACCES),
        (type("HttpResponseError", (Exception,), {"status_code": 403})("AuthorizationFailure"), errno.EACCES),
        (type("HttpError", (Exception,), {"code": 429})("The rate limit is exceeded"), errno.EAGAIN),
        (type("HttpError", (Exception,), {"code": 500})("Backend error"), errno.EIO),
    ],
)
@forked
def test_a_refusal_keeps_its_meaning(tmp_path, error, code):
    def refuse(file):
        raise error

    cloud.GCSFile.close = refuse
    with pytest.raises(torchward.SaveError, match=str(error)[-12:]) as caught:
        torchward.save(1, f"{cloud.serve(cloud.Google, tmp_path)}/model.pt")
    assert caught.value.errno == code
