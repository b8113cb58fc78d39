import gzip
import pickle

import pytest
import torch

from tests.guard.jobs import Listener, forked, printed, protect

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


class Custom:
    pass


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[:200_000], "checkpoint-truncated"),
        (lambda data: data[:20_000], "checkpoint-truncated"),
        (lambda data: b"", "checkpoint-truncated"),
        (lambda data: LFS_POINTER, "git-lfs-pointer"),
    ],
)
@forked
def test_a_failed_load_keeps_its_type_and_gains_the_files_diagnosis(tmp_path, damage, cause):
    torch.save(torch.ones(100_000), path := tmp_path / "a.pt")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Exception) as stock:
        torch.load(path)
    run = Listener()
    protect()
    with pytest.raises(stock.type) as by_path:
        torch.load(path)
    with path.open("rb") as file, pytest.raises(stock.type):
        torch.load(file)
    findings = [event["finding"] for event in run.events("finding")]
    assert [finding["cause"] for finding in findings] == [cause, cause]
    assert f"torchward: {findings[0]['summary']}" in printed(by_path.value)


@forked
def test_a_file_is_not_read_again_after_a_load_that_works_or_that_weights_only_refuses(tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr("torchward.formats.verify", checked.append)
    torch.save(Custom(), tmp_path / "a.pt")
    protect()
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "a.pt", weights_only=True)
    assert (type(torch.load(tmp_path / "a.pt", weights_only=False)), checked) == (Custom, [])


@forked
def test_a_sound_file_is_not_blamed_for_a_failed_load(tmp_path):
    torch.save(torch.ones(1), tmp_path / "a.pt")
    with gzip.open(tmp_path / "a.gz", "wb") as file:
        torch.save(torch.ones(1), file)
    protect()
    for source in (tmp_path / "a.pt", gzip.open(tmp_path / "a.gz")):  # noqa: SIM115
        with pytest.raises(RuntimeError) as caught:
            torch.load(source, map_location="nowhere")
        assert "torchward: " not in printed(caught.value)
