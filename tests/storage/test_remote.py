import errno
import gc
import os
import uuid

import pytest

from torchward.storage import locations, remote

MULTIPART = 60 << 20


@pytest.fixture(params=["s3", "memory", "file"])
def store(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("s3").url
    url = f"file://{tmp_path}" if request.param == "file" else f"memory://{uuid.uuid4().hex}"
    remote.make_folder(url)
    return url


def put(url, data):
    with remote.upload(url) as file:
        file.write(data)


def get(url):
    with locations.open_read(url) as file:
        return file.read()


@pytest.mark.parametrize("name", ["model.pt", "a b[1]é.pt"])
def test_an_upload_is_listed_and_read_back(store, name):
    put(f"{store}/{name}", b"0123456789")
    (found,) = locations.entries(store)
    assert (found.path, found.name, found.size, found.is_folder) == (f"{store}/{name}", name, 10, False)
    assert found.modified > 0
    with locations.open_read(found.path) as file:
        file.seek(-3, os.SEEK_END)
        assert file.read(100) == b"789"


@pytest.mark.parametrize("size", [10, MULTIPART])
def test_an_interrupted_upload_leaves_the_old_object_and_nothing_else(store, size):
    put(f"{store}/model.pt", b"old")
    with pytest.raises(KeyboardInterrupt), remote.upload(f"{store}/model.pt") as file:
        file.write(bytes(size))
        file.close()
        raise KeyboardInterrupt
    del file
    gc.collect()
    assert get(f"{store}/model.pt") == b"old"
    assert [found.name for found in locations.entries(store)] == ["model.pt"]


def test_an_interrupted_upload_leaves_no_parts_to_pay_for(s3):
    with pytest.raises(ZeroDivisionError), remote.upload(f"{s3.url}/model.pt") as file:
        file.write(bytes(MULTIPART))
        assert s3.unfinished_uploads() == ["model.pt"]
        raise ZeroDivisionError
    assert s3.unfinished_uploads() == []


def test_a_missing_object_is_enoent_with_its_url(store):
    for read in (locations.entry, locations.entries, locations.open_read):
        with pytest.raises(FileNotFoundError) as caught:
            read(f"{store}/absent")
        assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, f"{store}/absent")


def test_files_and_folders_are_not_taken_for_each_other(s3):
    s3.put("run/", b"")
    s3.put("run/model.pt", b"x")
    assert [found.name for found in locations.entries(f"{s3.url}/run/")] == ["model.pt"]
    assert locations.entry(f"{s3.url}/run").is_folder
    with pytest.raises(NotADirectoryError):
        locations.entries(f"{s3.url}/run/model.pt")
    with pytest.raises(IsADirectoryError):
        locations.open_read(f"{s3.url}/run")


def test_what_another_process_wrote_is_seen_at_once(s3):
    s3.put("run/1.pt", b"x")
    assert len(locations.entries(f"{s3.url}/run")) == 1
    s3.put("run/1.pt", b"longer")
    s3.put("run/2.pt", b"x")
    assert get(f"{s3.url}/run/1.pt") == b"longer"
    assert len(locations.entries(f"{s3.url}/run")) == 2


def test_an_unknown_scheme_is_an_os_error():
    with pytest.raises(OSError, match="nosuch"):
        locations.entry("nosuch://bucket/model.pt")


def test_a_mistyped_bucket_is_not_created(s3):
    remote.make_folder(f"{s3.url}-typo/run")
    with pytest.raises(FileNotFoundError):
        put(f"{s3.url}-typo/run/model.pt", b"x")


def test_a_lost_connection_is_an_os_error_and_the_old_object_stays(s3):
    s3.put("model.pt", b"old")
    s3.drop_after(100_000)
    with pytest.raises(OSError) as caught:
        put(f"{s3.url}/model.pt", bytes(1 << 20))
    assert caught.value.errno
    assert s3.get("model.pt") == b"old"
