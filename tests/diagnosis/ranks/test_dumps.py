"""Flight-recorder dumps in the form that NCCL writes. tests/supervisor/test_ranks.py has gloo's real ones."""

import json
import pickle
import random

import pytest

import torchward

TIMEOUT = "[rank0]:[E ProcessGroupNCCL.cpp:616] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)\n"


def dump(*calls, groups=None):
    """Each call is `NAME`, or `NAME?` if it has not finished, and may start with `GROUP/` and end with `*SIZE`."""
    entries, counts = [], {}
    for line, call in enumerate(calls, start=10):
        group, _, call = call.rpartition("/")
        name, _, size = call.rstrip("?").partition("*")
        counts[group] = counts.get(group, 0) + 1
        frames = [("/env/site-packages/torch/distributed/distributed_c10d.py", 1), ("/home/me/train.py", line)]
        entries.append(
            {
                "frames": [{"name": "f", "filename": path, "line": number} for path, number in frames],
                "process_group": (group or "0", "default_pg"),
                "collective_seq_id": counts[group],
                "profiling_name": f"nccl:{name}",
                "input_sizes": [[int(size or 4)]],
                "state": "started" if call.endswith("?") else "completed",
                "retired": not call.endswith("?"),
                "is_p2p": False,
            }
        )
    config = {name: {"ranks": str(ranks)} for name, ranks in {"0": [0, 1, 2], **(groups or {})}.items()}
    return {"version": "2.4", "pg_config": config, "entries": entries}


def explain(folder, *dumps):
    for rank, each in enumerate(dumps):
        if each is not None:
            (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(each, protocol=2))
    return [(finding.cause, finding.summary) for finding in torchward.explain(folder)]


DONE, WAITING = dump("broadcast", "all_reduce"), dump("broadcast", "all_reduce", "all_reduce?", "all_reduce?")
NEVER_ENTERED = "Rank 1 never entered all_reduce #3; it was last seen at train.py:11, in all_reduce #2."


@pytest.mark.parametrize(
    ("odd_one", "cause", "summary"),
    [
        (DONE, "hang", NEVER_ENTERED),
        (None, "hang", "Ranks 0, 2 waited in all_reduce #3 at train.py:12; there is no dump of rank 1."),
        (WAITING, "hang", "Every rank entered all_reduce #3, and it has not finished: suspect the network or a GPU."),
        (
            dump("broadcast", "all_reduce", "all_reduce_barrier?", "broadcast?"),
            "collective-mismatch",
            "Rank 1 called barrier #3 at train.py:12, but ranks 0, 2 called all_reduce #3 at train.py:12.",
        ),
        (
            dump("broadcast", "all_reduce", "all_reduce*8?"),
            "collective-mismatch",
            "Rank 1 called all_reduce #3 with 8 elements at train.py:12, "
            "but ranks 0, 2 called all_reduce #3 with 4 elements at train.py:12.",
        ),
    ],
)
def test_the_rank_at_fault_is_named(tmp_path, odd_one, cause, summary):
    assert explain(tmp_path, WAITING, odd_one, WAITING) == [(cause, summary)]


def test_the_dumps_of_a_healthy_job_show_nothing_even_if_taken_at_different_times(tmp_path):
    assert explain(tmp_path, DONE, DONE, DONE) == []
    assert explain(tmp_path, DONE, dump("broadcast", *["all_reduce"] * 9), DONE) == []


def test_a_rank_that_itself_waits_in_another_group_is_not_blamed(tmp_path):
    groups = {"1": [1, 2]}
    found = explain(tmp_path, dump("barrier?"), dump("1/all_gather?", groups=groups), dump(groups=groups))
    assert found[0][1].startswith("Rank 2 never entered")


def test_ranks_that_wait_for_each_other_in_two_groups_are_a_mismatch(tmp_path):
    first, second = dump("barrier?", groups={"1": [0, 1]}), dump("1/broadcast?", groups={"1": [0, 1]})
    assert explain(tmp_path, first, second, dump("barrier?"))[0][0] == "collective-mismatch"


def test_json_dumps_beside_a_log_name_the_rank_for_its_timeout_but_do_not_hide_its_cause(tmp_path):
    for rank, each in enumerate((WAITING, DONE, WAITING)):
        (tmp_path / f"rank{rank}_step500.json").write_text(json.dumps(each, indent=1))
    (tmp_path / "job.log").write_text(TIMEOUT)
    assert explain(tmp_path) == [("collective-timeout", NEVER_ENTERED)]
    (tmp_path / "job.log").write_text("[rank1]: torch.OutOfMemoryError: CUDA out of memory.\n" + TIMEOUT)
    assert explain(tmp_path)[0][0] == "gpu-oom"


def test_a_dump_is_never_run(tmp_path):
    class Hostile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    explain(tmp_path, WAITING | {"extra": Hostile()}, DONE, WAITING)
    assert not (tmp_path / "ran").exists()


def test_a_damaged_dump_gives_findings_or_a_clear_error(tmp_path):
    generator, path = random.Random(0), tmp_path / "trace_0"
    for whole in (pickle.dumps(WAITING, protocol=2), json.dumps(WAITING).encode()) * 150:
        data = bytearray(whole[: generator.choice([len(whole), generator.randrange(60, len(whole))])])
        for _ in range(generator.randrange(3)):
            data[generator.randrange(len(data))] = generator.randrange(256)
        path.write_bytes(data)
        try:
            assert all(finding.summary.endswith(".") for finding in torchward.explain(path))
        except ValueError as error:
            assert str(error).startswith(str(path))
