"""`save`, `load`, `check`, `latest` and `Checkpoints` against a real S3 server."""

import errno
import io
import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torchward
from tests.checkpoint import training
from tests.checkpoint.distributed.test_ranks import FSDP, own_values, restored
from tests.checkpoint.launching import Job, results
from tests.checkpoint.test_checkpoints import count_to
from tests.support.processes import torchward as command
from torchward.storage import lock

MULTIPART = 15 << 20  # Floats: more than one part of an upload.


def flip_a_bit(s3, key):
    data = bytearray(s3.get(key))
    data[data.index(b"data.pkl") + 100] ^= 1
    s3.put(key, bytes(data))


def test_a_saved_object_is_torchs_own_file_and_is_verified(s3):
    torchward.save({"weights": torch.ones(3)}, f"{s3.url}/run/model_1.pt")
    torchward.save_async({"weights": torch.zeros(3)}, f"{s3.url}/run/model_2.pt").result()
    assert torch.load(io.BytesIO(s3.get("run/model_1.pt")))["weights"].tolist() == [1, 1, 1]
    assert torchward.load(f"{s3.url}/run/model_2.pt")["weights"].tolist() == [0, 0, 0]
    flip_a_bit(s3, "run/model_2.pt")
    with pytest.raises(torchward.DamagedCheckpoint):
        torchward.load(f"{s3.url}/run/model_2.pt")
    verdicts = {result.path: result.verdict for result in torchward.check(f"{s3.url}/run")}
    assert verdicts == {f"{s3.url}/run/model_1.pt": "ok", f"{s3.url}/run/model_2.pt": "damaged"}
    assert command("latest", f"{s3.url}/run").stdout == f"{s3.url}/run/model_1.pt\n"
    assert command("check", f"{s3.url}/run/model_2.pt").returncode == 1
    assert torchward.latest(f"{s3.url}/absent") is None


def test_a_connection_that_drops_once_is_retried(s3):
    weights = torch.rand(1 << 18)
    s3.drop_after(500_000, once=True)
    torchward.save(weights, f"{s3.url}/model.pt")
    s3.drop_after(500_000, once=True)
    assert torch.equal(torchward.load(f"{s3.url}/model.pt"), weights)


def test_a_connection_that_stays_down_fails_the_save_and_the_old_object_stays(s3):
    torchward.save("old", f"{s3.url}/model.pt")
    s3.drop_after(55 << 20)
    with pytest.raises(torchward.SaveError) as caught:
        torchward.save(torch.zeros(MULTIPART), f"{s3.url}/model.pt")
    assert caught.value.filename == f"{s3.url}/model.pt"
    s3.mend()
    assert torchward.load(f"{s3.url}/model.pt") == "old"


@pytest.mark.parametrize(
    "read",
    [
        lambda url: torchward.load(f"{url}/step-00000002.pt"),
        torchward.latest,
        lambda url: torchward.Checkpoints(url).restore({"weights": None}),
    ],
    ids=["load", "latest", "restore"],
)
def test_a_connection_lost_while_reading_is_never_taken_for_damage(s3, read, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    for step in (1, 2):
        torchward.Checkpoints(f"{s3.url}/run").save(step, {"weights": torch.zeros(1 << 20)})
    s3.drop_after(2 << 20)
    with pytest.raises(OSError):
        read(f"{s3.url}/run")
    assert s3.names() == ["run/step-00000001.pt", "run/step-00000002.pt"]


def overwrite(s3, key, value):
    torch.save(value, file := io.BytesIO())
    s3.put(key, file.getvalue())


@pytest.mark.parametrize(
    "read",
    [
        lambda url: torchward.load(f"{url}/last.pt") == "the newer one",
        lambda url: torchward.load(f"{url}/last.pt", mmap=True) == "the newer one",
        lambda url: [result.verdict for result in torchward.check(f"{url}/last.pt")] == ["ok"],
        lambda url: [result.verdict for result in torchward.check(url)] == ["ok"],
        lambda url: torchward.latest(url) == f"{url}/last.pt",
    ],
    ids=["load", "mmap", "check", "check a folder", "latest"],
)
def test_an_object_that_is_replaced_under_its_reader_is_read_again(s3, read):
    overwrite(s3, "run/last.pt", "old")
    s3.before_download("run/last.pt", lambda: overwrite(s3, "run/last.pt", "the newer one"))
    assert read(f"{s3.url}/run")


def test_an_object_that_never_lies_still_is_not_taken_for_damaged(s3):
    overwrite(s3, "last.pt", 0)
    versions = itertools.count(1)
    s3.before_download("last.pt", lambda: overwrite(s3, "last.pt", next(versions)), times=100)
    with pytest.raises(OSError, match="replaced while it was being read"):
        torchward.load(f"{s3.url}/last.pt")
    with pytest.raises(OSError, match="replaced while it was being read"):
        torchward.latest(s3.url)


def test_a_run_resumes_exactly_prunes_and_sets_damage_aside(s3, tmp_path):
    training.train(f"{s3.url}/run/", 9, keep=2)
    flip_a_bit(s3, "run/step-00000009.pt")
    assert training.train(f"{s3.url}/run", 12, keep=2) == (list(range(7, 13)), training.train(tmp_path, 12)[1])
    assert s3.names() == ["run/.step-00000009.pt.set-aside", "run/step-00000009.pt", "run/step-00000012.pt"]


@pytest.mark.slow
def test_a_checkpoint_is_found_beyond_the_first_thousand_keys(s3):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: s3.put(f"run/log-{number}.txt", b"x"), range(1010)))
    count_to(f"{s3.url}/run", 2, 1, keep=1)
    assert torchward.latest(f"{s3.url}/run") == f"{s3.url}/run/step-00000002.pt"
    assert torchward.Checkpoints(f"{s3.url}/run").restore({"count": 0}) == 2
    assert len(s3.names()) == 1011


def save_large(url, step):
    torchward.Checkpoints(url, keep=1).save(step, {"count": torch.zeros(MULTIPART)})


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("before", [0, 1], ids=["first save", "later save"])
def test_a_kill_in_mid_upload_leaves_what_was_there_before(s3, ranks, before):
    url = f"{s3.url}/run"
    count_to(url, before)
    job = Job(ranks, save_large, url, 2)
    s3.drop_after(55 << 20, then=job.kill)
    assert job.outcomes() == [None] * ranks
    s3.mend()
    assert torchward.latest(url) == (f"{url}/step-00000001.pt" if before else None)
    assert count_to(url, 3, keep=1) == 3
    assert s3.names() == ["run/step-00000003.pt"]


@pytest.mark.slow
def test_fsdp_resumes_on_more_ranks_past_a_flipped_bit(s3):
    url = f"{s3.url}/run"
    _, weights = results(2, training.train, url, 6, keep=2, job=FSDP)[0]
    results(2, training.train, url, 9, keep=2, job=FSDP)
    assert [result.verdict for result in torchward.check(url)] == ["ok", "ok"]
    flip_a_bit(s3, "run/step-00000009/__1_0.distcp")
    assert torchward.latest(url) == f"{url}/step-00000006"
    assert results(3, restored, url, **FSDP) == [(6, weights)] * 3
    assert {name.split("/")[1] for name in s3.names()} == {".step-00000009.set-aside", "step-00000006"}


def test_a_step_saved_again_takes_the_place_of_the_first(s3):
    for found, expected in results(2, own_values, s3.url):
        assert found == expected
    assert s3.names() == [f"step-00000001/{name}" for name in (".metadata", "__0_1.distcp", "__1_1.distcp")]


def test_a_second_job_is_refused_while_the_first_renews_its_lease(s3, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    with torchward.Checkpoints(s3.url), pytest.raises(OSError, match="Another job") as caught:
        count_to(s3.url, 1)
    assert caught.value.errno == errno.EBUSY
    assert count_to(s3.url, 1) == 1


def test_a_lease_that_is_renewed_under_each_look_at_it_fails_no_save(s3):
    def renew():
        s3.put(lock.NAME, json.dumps(json.loads(s3.get(lock.NAME)) | {"renewed": time.time()}).encode())

    with torchward.Checkpoints(s3.url, background=False) as checkpoints:
        s3.before_download(lock.NAME, renew, times=100)
        checkpoints.save(1, {"count": 1})
    assert s3.names() == ["step-00000001.pt"]


def test_the_lease_of_a_job_that_died_elsewhere_runs_out(s3, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.1)
    s3.put(lock.NAME, json.dumps({"host": "node7", "pid": 1, "job": "gone"}).encode())
    assert count_to(s3.url, 1) == 1
    assert s3.names() == ["step-00000001.pt"]


def test_a_job_that_lost_its_lease_saves_and_prunes_no_more(s3):
    with pytest.raises(OSError, match=r"Another job \(process 1 on node7\)"):
        for step in torchward.Checkpoints(s3.url, keep=1, background=False).steps({}, 2, every=1):
            if step == 2:
                s3.put(lock.NAME, json.dumps({"host": "node7", "pid": 1, "job": "newer"}).encode())
    assert s3.names() == [lock.NAME, "step-00000001.pt"]


def test_an_overloaded_store_is_not_taken_for_another_job(s3, monkeypatch):
    import botocore.exceptions
    import s3fs.errors

    def slow_down(*arguments, **options):
        refusal = {"Error": {"Code": "SlowDown", "Message": "Please reduce your request rate."}}
        raise s3fs.errors.translate_boto_error(botocore.exceptions.ClientError(refusal, "GetObject"))

    with torchward.Checkpoints(s3.url) as checkpoints, monkeypatch.context() as patch:
        patch.setattr(s3fs.S3FileSystem(), "cat_file", slow_down)
        with pytest.raises(torchward.SaveError, match="request rate") as caught:
            checkpoints.save(1, {})
    assert (caught.value.errno, caught.value.findings) == (errno.EAGAIN, ())
