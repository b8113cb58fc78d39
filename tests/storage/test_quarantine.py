import os
from pathlib import Path

from torchward.storage.quarantine import set_aside


def test_checkpoint_leaves_the_folder_whole(tmp_path):
    checkpoint = tmp_path / "ckpt" / "checkpoint-30"
    checkpoint.mkdir(parents=True)
    (checkpoint / "optimizer.pt").write_bytes(b"cut")
    moved = Path(set_aside(str(checkpoint), out_of=str(checkpoint.parent)))
    assert os.listdir(checkpoint.parent) == []
    assert (moved / "optimizer.pt").read_bytes() == b"cut"


def test_one_set_aside_earlier_is_never_replaced(tmp_path):
    moved = []
    for data in (b"first", b"second"):
        (tmp_path / "model.pt").write_bytes(data)
        moved.append(Path(set_aside(str(tmp_path / "model.pt"))))
    assert [path.read_bytes() for path in moved] == [b"first", b"second"]
    assert [*tmp_path.rglob("*.pt"), *tmp_path.glob("model*")] == []


def test_folder_that_is_a_mount_keeps_it_hidden_inside(mounts, tmp_path):
    folder = mounts.tmpfs(tmp_path / "volume", "size=64k")
    (folder / "model.pt").write_bytes(b"cut")
    moved = Path(set_aside(str(folder / "model.pt"), out_of=str(folder)))
    assert moved == folder / ".model.pt.set-aside"
    assert os.listdir(tmp_path) == ["volume"]
