import json
import random

import pytest

from torchward.supervisor.resume.manifest import NAME, RunManifest, read_manifest, write_manifest


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("torchrun --node_rank=0 --master_addr a train.py", "torchrun --node_rank=1 --master_addr b train.py", True),
        ("torchrun --rdzv-id 7 --rdzv-endpoint=a:1 t.py", "torchrun --rdzv-id 8 --rdzv-endpoint=b:2 t.py", True),
        ("python t.py --dist-url tcp://a:1 --rank 0", "python t.py --dist-url tcp://b:1 --rank 1", True),
        ("python t.py --rank 8", "python t.py --rank 16", False),
        ("torchrun --nnodes 2 t.py", "torchrun --nnodes 4 t.py", False),
        ("python t.py --master_port 1 --lr 1", "python t.py --master_port 1 --lr 2", False),
    ],
)
def test_only_where_a_job_runs_may_change(one, other, same):
    assert RunManifest.of(one.split(), "0").is_for(other.split()) == same
    assert RunManifest.of(["bash", "-c", one], "0").is_for(["bash", "-c", other]) == same


def test_any_command_is_told_from_any_other_after_it_was_stored(tmp_path):
    generator = random.Random(0)
    for _ in range(100):
        one, other = (["t", *generator.choices(["", "a", "a b", "-x", "\udcff", "é\n"], k=2)] for _ in range(2))
        write_manifest(str(tmp_path), RunManifest.of(one, "0"))
        stored = read_manifest(str(tmp_path))
        assert stored.is_for(other) == (one == other)
        assert stored.differences(RunManifest.of(other, "0"))


def test_version_1_keeps_opening(tmp_path):
    keys = {"version": 1, "command": ["python", "t.py"], "digest": None, "hash_seed": "7", "finished": True}
    (tmp_path / NAME).write_text(json.dumps(keys))
    assert read_manifest(str(tmp_path)) == RunManifest(["python", "t.py"], None, "7", finished=True)
