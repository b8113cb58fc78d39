import errno
import os
import pickle
import resource
import shutil
import signal
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import torchward
from tests.checkpoint import training
from tests.checkpoint.killing import kill_and_resume
from tests.checkpoint.launching import Job, outcomes, results
from tests.checkpoint.test_checkpoints import count_to, flip_a_bit, listing
from torchward.checkpoint import layout
from torchward.checkpoint.distributed import ranks

DDP, FSDP = {"wrap": "ddp"}, {"wrap": "fsdp"}


def restored(folder, **job):
    state = training.build(**job)
    return torchward.Checkpoints(folder).restore(state), training.digest(state)


def stopped_and_unstopped(folder, job, background):
    for stop in (2, 5, 6, 12):
        _, weights = training.train(folder / "stopped", 12, 1, stop_after=stop, keep=2, job=job, background=background)
    return weights, training.train(folder / "unstopped", 12, None, job=job)[1]


@pytest.mark.parametrize(("job", "background"), [(DDP, True), (FSDP, True), (FSDP, False)], ids=str)
def test_two_ranks_resume_exactly(tmp_path, job, background):
    for stopped, unstopped in results(2, stopped_and_unstopped, tmp_path, job, background):
        assert stopped == unstopped
    assert listing(tmp_path / "stopped") == ["step-00000011", "step-00000012"]
    assert listing(tmp_path / "stopped" / "step-00000012") == [".metadata", "__0_0.distcp", "__1_0.distcp"]


@pytest.mark.slow
def test_two_ranks_killed_at_random_moments_end_on_the_same_weights(tmp_path):
    assert [same for _, same in kill_and_resume(tmp_path, 2, 3, DDP)] == [True] * 3


@pytest.fixture(scope="module")
def fsdp_run(tmp_path_factory):
    if torch.__version__ < "2.9":
        pytest.skip("FSDP2 needs a GPU in older torch")
    folder = tmp_path_factory.mktemp("fsdp")
    return folder, {total: results(2, training.train, folder, total, job=FSDP)[0][1] for total in (3, 6)}


@pytest.fixture
def saved(fsdp_run, tmp_path):
    """The folder of an FSDP job on two ranks, and the digest of its weights by step."""
    return shutil.copytree(fsdp_run[0], tmp_path / "run"), fsdp_run[1]


def test_fsdp_saved_on_two_ranks_resumes_on_three_past_a_flipped_bit(saved):
    folder, weights = saved
    flip_a_bit(folder / "step-00000006" / "__1_0.distcp")
    assert results(3, restored, folder, **FSDP) == [(3, weights[3])] * 3
    assert listing(folder) == [".step-00000006.set-aside", "step-00000003"]
    assert [ran for ran, _ in results(3, training.train, folder, 5, job=FSDP)] == [[4, 5]] * 3


def flip_in_index(folder):
    index = (folder / ".metadata").read_bytes()
    (folder / ".metadata").write_bytes(index.replace(b"model.0.bias", b"model.0.biar"))


@pytest.mark.parametrize(
    "damage",
    [
        flip_in_index,
        lambda folder: (folder / ".metadata").unlink(),
        lambda folder: os.truncate(folder / ".metadata", 100),
        lambda folder: (folder / "__0_0.distcp").unlink(),
        lambda folder: os.truncate(folder / "__1_0.distcp", 5000),
        lambda folder: [path.unlink() for path in folder.iterdir()],
    ],
    ids=["index flipped", "no index", "index cut", "no shard", "shard cut", "emptied"],
)
def test_one_process_resumes_a_sharded_checkpoint_past_any_damage(saved, damage):
    folder, weights = saved
    damage(folder / "step-00000006")
    assert restored(folder) == (3, weights[3])


@pytest.mark.parametrize("job", [DDP, FSDP], ids=str)
def test_one_processs_file_resumes_on_two_ranks_and_is_pruned_in_turn(tmp_path, job):
    _, weights = training.train(tmp_path, 3)
    assert results(2, restored, tmp_path, **job) == [(3, weights)] * 2
    results(2, training.train, tmp_path, 4, keep=1, job=job)
    assert listing(tmp_path) == ["step-00000004"]
    training.train(tmp_path, 5, keep=1)
    assert listing(tmp_path) == ["step-00000005.pt"]


def loaded_by_plain_torch(path):
    state = training.build(**FSDP)
    model, optim = get_state_dict(state["model"], state["optim"])
    dcp.load(found := {"model": model, "optim": optim, "epoch": None}, checkpoint_id=path)
    set_state_dict(state["model"], state["optim"], model_state_dict=found["model"], optim_state_dict=found["optim"])
    return training.digest(state), found["epoch"]


def test_plain_torch_reads_a_sharded_checkpoint(saved, tmp_path):
    folder, weights = saved
    assert results(2, loaded_by_plain_torch, folder / "step-00000006") == [(weights[6], 1)] * 2
    dcp_to_torch_save(folder / "step-00000006", tmp_path / "whole.pt")
    whole = torch.load(tmp_path / "whole.pt", weights_only=True)
    training.build()["model"].load_state_dict(whole["model"])
    assert whole["optim"]["param_groups"][0]["params"][0] == "0.weight"
    assert [(result.format, result.verdict) for result in torchward.check(folder)] == [("dcp", "ok")] * 2


def test_a_folder_that_plain_torch_saved_is_refused_and_left_alone(tmp_path):
    with pytest.warns(UserWarning):
        dcp.save({"count": torch.ones(1)}, checkpoint_id=tmp_path / "step-00000001")
    with pytest.raises(ValueError, match="was not saved by torchward"):
        count_to(tmp_path, 2)
    for step in (2, 3):
        torchward.Checkpoints(tmp_path, keep=1).save(step, {})
    assert listing(tmp_path) == ["step-00000001", "step-00000003.pt"]


def own_values(folder):
    def values(rank):
        own = {"sum": rank / 2, "queue": torch.full((rank + 1,), rank), "bank": torch.full((3,), rank), "none": {}}
        return own | {"shared": torch.ones(1 << 18), "nested": {rank: [torch.zeros(0), (torch.tensor(rank),)]}}

    with torchward.Checkpoints(folder) as checkpoints:
        checkpoints.save(1, state := dict.fromkeys(values(0)))
        checkpoints.save(1, values(dist.get_rank()))
        checkpoints.restore(state)
    return repr(state), repr(values(dist.get_rank()))


def test_each_rank_gets_its_own_values_back_and_shared_ones_are_stored_once(tmp_path):
    for found, expected in results(2, own_values, tmp_path):
        assert found == expected
    assert listing(tmp_path) == ["step-00000001"]
    assert sum(path.stat().st_size for path in (tmp_path / "step-00000001").iterdir()) < 1.5 * (1 << 20)


def with_one_disk_failing(folder, background):
    state = {"own": torch.zeros(1)}
    with torchward.Checkpoints(folder, keep=1, background=background) as checkpoints:
        for step in checkpoints.steps(state, 10**9, every=2):
            if step == 3 and dist.get_rank() == 1:
                state["own"] = torch.zeros(1 << 20)
                resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))


@pytest.mark.parametrize("background", [True, False])
def test_one_ranks_failed_write_raises_on_all_with_its_errno(tmp_path, background):
    for error in outcomes(2, with_one_disk_failing, tmp_path, background):
        assert isinstance(error, torchward.SaveError)
        assert (error.errno, error.filename) == (errno.EFBIG, str(tmp_path / "step-00000004"))
        assert error.findings[0].evidence[0].rank == 1
    assert listing(tmp_path) == ["step-00000002"]


def test_a_full_disk_raises_on_all_and_the_old_checkpoint_stays(tmp_path, mounts):
    folder = mounts.tmpfs(tmp_path / "disk", "size=500k")
    errors = outcomes(2, training.train, folder, job=DDP | {"width": 1024})
    assert [error.errno for error in errors] == [errno.ENOSPC] * 2
    assert listing(folder) == ["step-00000003"]


def with_one_rank_short_of_memory(folder):
    state = {"own": torch.empty(1 << 28) if dist.get_rank() else None}
    with torchward.Checkpoints(folder) as checkpoints:
        if dist.get_rank():
            room = psutil.Process().memory_info().vms + (1 << 29)
            resource.setrlimit(resource.RLIMIT_AS, (room, room))
        checkpoints.save(1, state)


def test_one_ranks_failed_snapshot_raises_on_all(tmp_path):
    assert [error.errno for error in outcomes(2, with_one_rank_short_of_memory, tmp_path)] == [errno.ENOMEM] * 2
    assert listing(tmp_path) == []


def misused(folder):
    errors = []
    with torchward.Checkpoints(folder) as checkpoints:
        for step, state in [(dist.get_rank(), {}), (1, {"value": print if dist.get_rank() else 0})]:
            try:
                checkpoints.save(step, state)
            except Exception as error:
                errors.append(type(error))
    return errors


def test_one_ranks_mistake_raises_on_all(tmp_path):
    assert results(2, misused, tmp_path) == [[ValueError, TypeError]] * 2


def on_disks_of_their_own(folder):
    (own := folder / str(dist.get_rank())).mkdir()
    os.chdir(own)
    count_to("/proc/self/cwd/run", 1)


def test_ranks_that_share_no_folder_are_told_so(tmp_path):
    for error in outcomes(2, on_disks_of_their_own, tmp_path):
        assert "The ranks do not see the same folder" in str(error)
    assert listing(tmp_path / "0" / "run") == []


def patience(hours):
    dist.distributed_c10d._set_pg_timeout(timedelta(hours=hours))
    group = ranks.RankGroup()
    return group.on_all(lambda: group.timeout)  # No rank may exit while the other is still connecting.


def test_ranks_wait_for_each_other_as_long_as_the_job_allows():
    assert results(2, patience, 3) == [timedelta(hours=3)] * 2


def test_a_second_job_is_refused_on_all_its_ranks(tmp_path):
    with torchward.Checkpoints(tmp_path):
        assert [error.errno for error in outcomes(2, count_to, tmp_path, 1)] == [errno.EBUSY] * 2


def with_a_stalled_rank(folder, how):
    dist.barrier()
    with torchward.Checkpoints(folder) as checkpoints:
        for _ in checkpoints.steps({}, 9, every=1):
            if dist.get_rank() and how == "in its step":
                time.sleep(600)
            elif dist.get_rank():
                os.fsync = os.fdatasync = lambda fd: os.kill(os.getpid(), signal.SIGSTOP)


def with_timeout(seconds, function, *arguments):
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds))
    return function(*arguments)


@pytest.mark.parametrize("how", ["in its step", "in its save"])
def test_a_stalled_rank_fails_the_others_within_the_jobs_timeout(tmp_path, how):
    error = Job(2, with_timeout, 2, with_a_stalled_rank, tmp_path, how).first_outcome()
    assert isinstance(error, RuntimeError)
    assert "2000ms" in str(error) or "closed" in str(error).lower()


def with_a_slow_disk():
    return ranks.RankGroup().on_first(lambda: time.sleep(4) or "written")


def test_a_slow_disk_is_not_taken_for_a_stalled_rank():
    assert results(2, with_timeout, 3, with_a_slow_disk) == ["written"] * 2


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_in_the_metadata_is_run_by_a_restore_or_by_pruning(saved, tmp_path):
    folder, _ = saved
    path = folder / "step-00000006" / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    metadata.planner_data = MakesFolder(tmp_path / "ran")
    path.write_bytes(layout.with_checksum(pickle.dumps(metadata, protocol=4)))
    with pytest.raises((ValueError, torchward.DamagedCheckpoint), match=r"\.metadata was not loaded: .*mkdir"):
        restored(folder)
    torchward.Checkpoints(folder, keep=1).save(7, {})
    assert not (tmp_path / "ran").exists()
    assert listing(folder) == ["step-00000006", "step-00000007.pt"]


def with_nan_on_one_rank(folder):
    state = {"weight": torch.nn.Parameter(torch.ones(2))}
    for step in torchward.Checkpoints(folder, keep=1).steps(state, 4, every=1):
        if step == 2 and dist.get_rank():
            state["weight"].data[0] = torch.nan


def test_a_nan_on_any_rank_keeps_the_last_finite_checkpoint(tmp_path):
    results(2, with_nan_on_one_rank, tmp_path)
    assert listing(tmp_path) == ["step-00000001", "step-00000004"]
    torchward.Checkpoints(tmp_path, keep=1).save(5, {"weight": torch.full((2,), torch.nan)})
    assert listing(tmp_path) == ["step-00000001", "step-00000005.pt"]


def open_and_close_groups(times):
    for _ in range(times):
        group = ranks.RankGroup()
        last = group.on_first(lambda: "done")
        group.close()
    return last


def test_a_group_can_be_closed_right_after_its_last_collective():
    assert results(2, open_and_close_groups, 60) == ["done", "done"]
