"""Machines that are not to be had here, as facts laid out after their own documentation."""

import errno
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchward.doctor.checkup import run_checks
from torchward.doctor.facts.checkpoint_size import CheckpointSize
from torchward.doctor.facts.folder import FolderFacts
from torchward.doctor.facts.job import Job
from torchward.doctor.facts.machine import MachineFacts
from torchward.findings import as_text
from torchward.host.cgroups import CgroupMemory
from torchward.host.disks.mounts import Mount, Space
from torchward.host.disks.quota import Quota, QuotaLimit
from torchward.host.gpus import Gpu
from torchward.host.interpreter import Interpreter
from torchward.host.limits import Limit
from torchward.host.memory import Memory
from torchward.host.packages import Environment
from torchward.host.tasks import TaskLimit

GB = 10**9
NO_LIMIT = QuotaLimit(0, None, None)


def folder(path="/data/ckpt", point="/data", type="ext4", root="/", free=500 * GB, **facts):
    mount = Mount(2, 1, root, point, type, "source", frozenset())
    return FolderFacts(path, path, Space(point, free, free, 10**6, 10**6), mount, type, **facts)


def python(version=(3, 11, 7), **packages):
    return Interpreter(Environment("/my env/bin/python", version, packages), "/tmp", None)


def cgroup(limit, working_set=0, swap=0):
    return CgroupMemory(limit, limit, working_set, None, swap, 0, "/sys/fs/cgroup/memory.max")


HEALTHY = MachineFacts(
    python(numpy="2.1.0", matplotlib="3.9.0", safetensors="0.8.0"),
    Memory(64 * GB, 60 * GB, 0),
    temp_dir=folder("/tmp", "/"),
    checkpoints=folder(),
    shm=folder("/dev/shm", "/dev/shm", "tmpfs", free=32 * GB),
    open_files=Limit(1024, 524288),
    tasks=TaskLimit("ulimit -u", 4096, 300),
    memory_maps=65530,
    cpus=16,
)
DOCKERS_SHM = folder("/dev/shm", "/dev/shm", "tmpfs", free=64 << 20)


def findings(on="", job=None, **facts):
    job = Job(frozenset(on.split()), "/data/ckpt", **(job or {}))
    return run_checks(job, replace(HEALTHY, **facts)).findings


def verdicts(*arguments, **facts):
    return [f"{finding.severity} {finding.cause}" for finding in findings(*arguments, **facts)]


def text(*arguments, **facts):
    return "\n".join(map(as_text, findings(*arguments, **facts)))


@pytest.mark.parametrize("on", ["", "docker", "kubernetes", "slurm", "macos", "windows"])
def test_a_healthy_machine_has_no_finding(on):
    assert verdicts(on) == []
    assert (
        verdicts(
            on, {"keep": 3, "workers": 32, "batch_bytes": 150_000_000}, checkpoint=CheckpointSize(20 * GB, 20 * GB)
        )
        == []
    )


@pytest.mark.parametrize(
    ("on", "fix"),
    [
        ("docker", "--shm-size="),
        ("docker", "shm_size:"),
        ("kubernetes", "medium: Memory"),
        ("colab", "%load_ext torchward"),
        ("", "remount,size="),
    ],
)
def test_a_small_dev_shm_gets_the_fix_for_its_platform(on, fix):
    assert fix in text(on, {"workers": 8, "batch_bytes": 10**8}, shm=DOCKERS_SHM)


def test_a_missing_dev_shm_is_to_be_mounted_and_not_enlarged():
    [finding] = findings(job={"workers": 2}, shm=replace(DOCKERS_SHM, exists=False))
    assert (finding.severity, finding.fixes[0].text) == ("error", "Mount a writable one.")


def test_only_what_the_user_said_of_the_loader_makes_an_error():
    assert verdicts(shm=DOCKERS_SHM) == ["warning shm-exhausted"]
    assert verdicts(job={"workers": 8}, shm=DOCKERS_SHM) == ["warning shm-exhausted"]
    assert verdicts(job={"batch_bytes": 10**8}, shm=DOCKERS_SHM) == ["error shm-exhausted"]
    assert verdicts(job={"workers": 0, "batch_bytes": 10**8}, shm=DOCKERS_SHM) == []
    assert verdicts(job={"workers": 2, "batch_bytes": 10**7}, shm=DOCKERS_SHM) == []
    assert verdicts(job={"workers": 2, "batch_bytes": 10**7, "prefetch": 4}, shm=DOCKERS_SHM) == ["error shm-exhausted"]


@pytest.mark.parametrize(
    ("on", "place", "fix"),
    [
        ("docker", folder(point="/", type="overlay"), "-v "),
        ("docker", folder(point="/", type="btrfs"), "volumes:"),
        ("docker", folder(root=f"/var/lib/docker/volumes/{'3f' * 32}/_data"), "--rm"),
        ("kubernetes", folder(root="/var/lib/kubelet/pods/7c/volumes/kubernetes.io~empty-dir/out"), "laim"),
        ("colab", folder("/content/drive/MyDrive/ckpt", "/", "overlay"), "drive.mount"),
        ("slurm", folder("/tmp/ckpt", "/tmp", "xfs"), "requeued"),
        ("", folder(type="tmpfs"), "in memory"),
    ],
)
def test_a_folder_that_will_not_last_is_a_warning(on, place, fix):
    assert verdicts(on, checkpoints=place) == ["warning ephemeral-storage"]
    assert fix in text(on, checkpoints=place)


@pytest.mark.parametrize(
    ("on", "place"),
    [
        ("docker", folder(root="/var/lib/docker/volumes/checkpoints/_data")),
        ("kubernetes", folder(type="nfs4")),
        ("colab", folder("/content/drive/MyDrive/ckpt", "/content/drive", "fuse.drive")),
        ("slurm", folder("/scratch/ada", "/scratch", "lustre")),
        ("", folder("/tmp/ckpt", "/", "btrfs")),
    ],
)
def test_a_folder_that_lasts_gets_no_finding(on, place):
    assert verdicts(on, checkpoints=place) == []


def test_the_checkpoints_that_are_there_count_toward_those_kept():
    small, job = folder(free=25 * GB), {"keep": 3}
    assert verdicts(job=job, checkpoints=small, checkpoint=CheckpointSize(20 * GB, GB, present=(20 * GB,) * 5)) == []
    assert "need 40.0 GB" in text(
        job=job, checkpoints=small, checkpoint=CheckpointSize(20 * GB, GB, present=(20 * GB,) * 2)
    )


def test_without_keep_room_for_one_checkpoint_is_a_warning_and_for_none_an_error():
    assert verdicts(checkpoints=folder(free=30 * GB), checkpoint=CheckpointSize(20 * GB, GB)) == ["warning disk-full"]
    assert verdicts(checkpoints=folder(free=19 * GB), checkpoint=CheckpointSize(20 * GB, GB)) == ["error disk-full"]


def test_a_mount_that_reports_no_size_is_not_called_full():
    assert verdicts(checkpoints=folder(type="fuse.gcsfuse", free=0), checkpoint=CheckpointSize(GB, GB)) == []


def test_a_full_disk_is_one_finding_with_the_numbers():
    full = replace(folder(write_errno=errno.ENOSPC), space=Space("/data", 9 * GB, 0, 99, 50))
    [finding] = findings(checkpoints=full, checkpoint=CheckpointSize(GB, GB))
    assert (finding.cause, finding.confidence) == ("disk-full", "certain")
    assert "need 2.0 GB" in as_text(finding)


@pytest.mark.parametrize(
    ("quota", "expected"),
    [
        (Quota("user", QuotaLimit(45 * GB, None, 50 * GB), NO_LIMIT), ["error disk-quota"]),
        (Quota("user", QuotaLimit(45 * GB, 50 * GB, 100 * GB), NO_LIMIT), ["warning disk-quota"]),
        (Quota("group", NO_LIMIT, QuotaLimit(995, None, 1000)), ["error disk-quota"]),
        (Quota("user", QuotaLimit(GB, 50 * GB, 60 * GB), QuotaLimit(5, 100, 200)), []),
    ],
)
def test_a_quota_applies_however_empty_the_disk(quota, expected):
    assert verdicts("slurm", {"keep": 2}, quotas=[quota], checkpoint=CheckpointSize(4 * GB, GB, files=6)) == expected


def test_fat32_takes_shards_but_no_large_file_and_ulimit_is_not_blamed():
    stick = folder(type="vfat", largest_file=2**32 - 1)
    assert verdicts(checkpoints=stick, checkpoint=CheckpointSize(9 * GB, 3 * GB, files=4)) == []
    assert verdicts(checkpoints=stick, checkpoint=CheckpointSize(5 * GB, 5 * GB)) == ["error file-too-large"]
    assert "ulimit" not in text(checkpoints=stick, checkpoint=CheckpointSize(5 * GB, 5 * GB))


def test_lightning_needs_room_for_a_checkpoint_in_tmpdir():
    facts = {"temp_dir": folder("/tmp", "/", free=GB), "checkpoint": CheckpointSize(2 * GB, 2 * GB)}
    assert verdicts(**facts) == []
    assert verdicts(python=python(lightning="2.6.6"), **facts) == ["warning disk-full"]


def test_an_unusable_tmpdir_is_an_error_only_if_python_has_no_other():
    closed = folder("/tmp", "/", write_errno=errno.EROFS)
    assert verdicts(temp_dir=closed) == ["warning read-only-filesystem"]
    assert verdicts(temp_dir=closed, python=replace(python(), temp_dir=None)) == ["error read-only-filesystem"]


@pytest.mark.parametrize(("on", "fix"), [("docker", "--memory="), ("kubernetes", "limits"), ("slurm", "--mem=")])
def test_a_cgroups_limit_applies_however_large_the_machine(on, fix):
    job = {"workers": 8, "batch_bytes": GB // 2}
    assert verdicts(on, job, cgroup=cgroup(4 * GB)) == ["error oom-killed"]
    assert fix in text(on, job, cgroup=cgroup(4 * GB))
    assert verdicts(on, job, cgroup=cgroup(16 * GB)) == []


def test_memory_that_swap_or_a_neighbours_exit_could_supply_is_no_error():
    job = {"workers": 8, "batch_bytes": GB // 2}
    assert verdicts(job=job, cgroup=cgroup(16 * GB, working_set=15 * GB)) == ["warning oom-killed"]
    assert verdicts(job=job, cgroup=cgroup(4 * GB, swap=None), memory=Memory(64 * GB, 60 * GB, 8 * GB)) == [
        "warning oom-killed"
    ]
    assert verdicts("macos", job, memory=Memory(8 * GB), shm=None) == ["warning oom-killed"]


def test_checkpoints_on_a_tmpfs_count_as_memory():
    facts = {
        "checkpoints": folder(type="tmpfs"),
        "checkpoint": CheckpointSize(2 * GB, 2 * GB),
        "cgroup": cgroup(6 * GB),
    }
    assert verdicts(job={"keep": 3}, **facts) == ["error oom-killed", "warning ephemeral-storage"]


def test_a_checkpoint_must_fit_the_address_space_unless_it_may_be_on_a_gpu():
    facts = {"address_space": Limit(8 * GB), "checkpoint": CheckpointSize(9 * GB, 9 * GB)}
    assert verdicts(**facts) == ["error host-oom"]
    assert verdicts(has_gpu=True, **facts) == ["warning host-oom"]
    assert verdicts(address_space=Limit(100 * GB)) == []


def test_windows_commit_limit_is_an_error_only_without_a_page_file_that_could_grow():
    def on_windows(commit_limit, commit_free):
        memory = Memory(16 * GB, 9 * GB, None, commit_limit, commit_free)
        return verdicts("windows", {"workers": 8}, memory=memory, has_gpu=True, shm=None)

    assert on_windows(16 * GB, GB) == ["error pagefile-too-small"]
    assert on_windows(20 * GB, GB) == ["warning pagefile-too-small"]
    assert on_windows(48 * GB, 36 * GB) == []


def test_strict_overcommit_is_not_called_a_page_file():
    assert verdicts(job={"workers": 8}, memory=Memory(64 * GB, 60 * GB, 0, 32 * GB, GB)) == ["error host-oom"]


def test_a_busy_gpu_matters_only_if_the_job_can_see_it():
    busy, idle = Gpu(0, "GPU-aa", "A100", 80 * GB, 70 * GB), Gpu(1, "GPU-bb", "A100", 80 * GB, GB)
    assert "CUDA_VISIBLE_DEVICES=GPU-bb" in text(gpus=[busy, idle], visible_gpus=[busy, idle])
    assert verdicts(gpus=[busy, idle], visible_gpus=[idle]) == []


def test_few_tasks_or_maps_are_named():
    assert verdicts(job={"workers": 16}, tasks=TaskLimit("pids.max", 64, 5)) == ["error thread-limit"]
    assert verdicts(memory_maps=1000) == ["warning mmap-limit"]


def test_a_hard_limit_that_is_too_low_is_not_offered_as_the_fix():
    advice = text(job={"workers": 8}, open_files=Limit(40, 40))
    assert "sudo prlimit" in advice and "ulimit -Hn" not in advice
    assert "ulimit -Hn" in text(job={"workers": 8}, open_files=Limit(40, 524288))


def test_the_default_limits_of_macos_suit_an_ordinary_job():
    facts = {"open_files": Limit(256), "tasks": TaskLimit("ulimit -u", 1392, 500), "shm": None, "memory_maps": None}
    assert verdicts("macos", {"workers": 8}, memory=Memory(16 * GB), **facts) == []


@pytest.mark.parametrize(
    ("package", "cause", "bad", "good"),
    [
        ("matplotlib", "fork-unsafe", ["3.1.1", "3.2.2"], ["3.1.0", "3.3.0rc1", "3.10.0"]),
        ("numpy", "numpy-zero-size-bug", ["1.9.3", "1.22.4"], ["1.23.0", "2.0.0"]),
        ("safetensors", "unsafe-overwrite", ["0.4.5", "0.7.0"], ["0.8.0", "0.10.0"]),
    ],
)
def test_a_known_bad_release_is_a_warning_and_its_neighbours_are_not(package, cause, bad, good):
    for version in bad:
        assert verdicts(python=python(**{package: version})) == [f"warning {cause}"]
        assert f"'/my env/bin/python' -m pip install --upgrade \"{package}>=" in text(
            python=python(**{package: version})
        )
    for version in good:
        assert verdicts(python=python(**{package: version})) == []


def test_matplotlibs_hook_is_harmless_where_it_never_runs():
    assert verdicts(python=python((3, 6, 15), matplotlib="3.2.2")) == []
    assert verdicts("windows", python=python(matplotlib="3.2.2")) == []
    assert findings("macos", python=python((3, 7, 4), matplotlib="3.2.2"))[0].confidence == "likely"


def test_no_upgrade_is_offered_that_this_python_cannot_install():
    advice = text(python=python((3, 7, 4), numpy="1.21.6"))
    assert "Python 3.8" in advice
    assert "pip install" not in advice


@given(
    st.sampled_from(["", "docker", "kubernetes", "slurm", "colab", "windows", "macos"]),
    st.integers(1, 10**15),
    st.integers(0, 10**13),
    st.none() | st.integers(1, 50),
    st.none() | st.integers(0, 500),
    st.none() | st.integers(1, 10**11),
)
def test_any_job_gets_findings_with_evidence_and_a_fix_errors_first(on, size, free, keep, workers, batch):
    job = {"keep": keep, "workers": workers, "batch_bytes": batch}
    found = findings(on, job, checkpoint=CheckpointSize(size, size), checkpoints=folder(free=free), cgroup=cgroup(free))
    assert all(finding.evidence and finding.fixes for finding in found)
    assert [finding.severity for finding in found] == sorted(finding.severity for finding in found)
