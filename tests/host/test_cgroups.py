"""The trees follow the kernel's cgroup-v2.rst and cgroup-v1/memory.rst, as each runtime lays them out."""

import pytest

from tests.host.trees import write_tree
from torchward.host.cgroups import cgroup_memory, find_cgroup
from torchward.host.tasks import tightest_task_limit

GIB = 1 << 30
V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw,nsdelegate"
V1_MOUNT = "40 36 0:36 {} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"


def v2(path, limit="max", usage=0, cache=0, kills=0, swap="max"):
    files = {
        "memory.max": limit,
        "memory.current": usage,
        "memory.peak": usage + 1,
        "memory.swap.max": swap,
        "memory.stat": f"anon 1\nfile {usage}\nshmem 7\ninactive_file {cache // 2}\nactive_file {cache // 2}",
        "memory.events": f"low 0\nhigh 0\nmax 9\noom 5\noom_kill {kills}\noom_group_kill 0",
    }
    return {f"sys/fs/cgroup/{path}/{name}": text for name, text in files.items()}


def v1(path, limit=V1_UNLIMITED, usage=0, cache=0, kills=0, inherited=None, with_swap=V1_UNLIMITED):
    files = {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": usage,
        "memory.stat": f"hierarchical_memory_limit {inherited or limit}\nhierarchical_memsw_limit {with_swap}\n"
        f"total_inactive_file {cache}\ntotal_active_file 0",
        "memory.oom_control": f"oom_kill_disable 0\nunder_oom 0\noom_kill {kills}",
    }
    return {f"sys/fs/cgroup/memory/{path}/{name}": text for name, text in files.items()}


@pytest.fixture
def memory_of(tmp_path):
    def read(membership, mountinfo, files):
        root = write_tree(tmp_path, {"proc/7/cgroup": membership, "proc/self/mountinfo": mountinfo} | files)
        cgroup = find_cgroup("memory", 7, root)
        return cgroup and cgroup_memory(cgroup)

    return read


def test_a_container_in_a_cgroup_namespace_sees_its_limit_at_the_top(memory_of):
    memory = memory_of("0::/", V2_MOUNT.format("/"), v2("", 4 * GIB, 3 * GIB, cache=2 * GIB, kills=2, swap=0))
    assert (memory.limit, memory.usage, memory.working_set) == (4 * GIB, 3 * GIB, GIB)
    assert (memory.peak, memory.oom_kills, memory.swap) == (3 * GIB + 1, 2, 0)


def test_a_slurm_task_is_held_to_its_jobs_limit_and_counts_only_its_own_kills(memory_of):
    job = "system.slice/slurmstepd.scope/job_81"
    files = (
        v2(job, 8 * GIB, 5 * GIB, kills=3) | v2(f"{job}/step_0", 8 * GIB, 2 * GIB) | v2(f"{job}/step_0/task_0", kills=1)
    )
    memory = memory_of(f"0::/{job}/step_0/task_0", V2_MOUNT.format("/"), files)
    assert (memory.limit, memory.usage, memory.oom_kills) == (8 * GIB, 5 * GIB, 1)
    assert memory.limit_file.endswith("job_81/memory.max")


def test_a_group_without_the_controller_is_charged_to_its_parent(memory_of):
    memory = memory_of("0::/pod/inner", V2_MOUNT.format("/"), v2("pod", GIB, 5, kills=4))
    assert (memory.limit, memory.oom_kills) == (GIB, 4)


def test_no_limit_is_none_in_both_versions(memory_of):
    assert memory_of("0::/user", V2_MOUNT.format("/"), v2("user", usage=9)).limit is None
    assert memory_of("4:memory:/user", V1_MOUNT.format("/"), v1("user", usage=9)).limit is None


def test_docker_on_v1_mounts_only_the_containers_own_group(memory_of):
    files = v1("", 2 * GIB, GIB, cache=GIB // 4, kills=1, with_swap=3 * GIB)
    memory = memory_of("5:cpu,cpuacct:/docker/3f\n4:memory:/docker/3f", V1_MOUNT.format("/docker/3f"), files)
    assert (memory.limit, memory.working_set, memory.swap, memory.oom_kills) == (2 * GIB, 3 * GIB // 4, GIB, 1)


def test_v1_finds_the_limit_of_a_parent_that_is_out_of_sight(memory_of):
    assert memory_of("4:memory:/pod/c", V1_MOUNT.format("/pod/c"), v1("", inherited=GIB)).limit == GIB


def test_a_hybrid_system_takes_memory_from_v1(memory_of):
    mountinfo = V1_MOUNT.format("/") + "\n46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"
    assert memory_of("4:memory:/a:b\n0::/", mountinfo, v1("a:b", GIB)).limit == GIB


@pytest.mark.parametrize(("membership", "mount_root"), [("0::/../other", "/"), ("0::/", "/.."), ("", "/")])
def test_anothers_limit_is_never_taken_for_ours(memory_of, membership, mount_root):
    assert memory_of(membership, V2_MOUNT.format(mount_root), v2("", GIB)) is None


def test_the_root_group_of_v2_has_nothing_to_say(memory_of):
    assert memory_of("0::/", V2_MOUNT.format("/"), {}) is None


def test_the_limit_on_tasks_is_the_one_with_the_least_room(tmp_path):
    counts = {"pod/pids.max": 1000, "pod/pids.current": 990, "pod/c/pids.max": 100, "pod/c/pids.current": 5}
    files = {f"sys/fs/cgroup/{name}": number for name, number in counts.items()}
    root = write_tree(tmp_path, files | {"proc/self/cgroup": "0::/pod/c", "proc/self/mountinfo": V2_MOUNT.format("/")})
    tasks = tightest_task_limit(root)
    assert (tasks.limit, tasks.used) == (1000, 990)
