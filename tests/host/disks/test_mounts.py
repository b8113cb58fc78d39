import sys

from hypothesis import given
from hypothesis import strategies as st

from tests.host.trees import write_tree
from torchward.host.disks.mounts import is_within, mount_at, mount_holding, nearest_existing, read_mounts, space_at

MOUNTINFO = """\
26 32 0:24 / /proc rw,relatime - proc proc rw
32 2 254:0 / / rw,relatime shared:1 master:7 - ext4 /dev/vda rw,discard
40 32 0:40 / /data/old rw - tmpfs tmpfs rw,size=4k
41 32 0:41 /export /data ro - nfs4 filer:/vol rw,vers=4.2
42 32 0:42 / /scratch rw - xfs /dev/sdb rw
43 42 0:43 / /scratch rw - tmpfs  rw
44 32 0:44 / /media/My\\040Disk rw - vfat /dev/sdc1 rw"""


def holding(tmp_path, path):
    return mount_holding(path, read_mounts(write_tree(tmp_path, {"proc/self/mountinfo": MOUNTINFO})))


def test_a_path_belongs_to_the_innermost_mount_and_not_to_a_lookalike(tmp_path):
    assert holding(tmp_path, "/proc/1").type == "proc"
    assert holding(tmp_path, "/process").type == "ext4"


def test_a_covered_mount_is_passed_over(tmp_path):
    assert holding(tmp_path, "/data/old/x").type == "nfs4"
    assert holding(tmp_path, "/scratch/x").in_memory


def test_escaped_names_and_both_lists_of_options_are_read(tmp_path):
    assert holding(tmp_path, "/media/My Disk/x").type == "vfat"
    assert {"ro", "vers=4.2"} <= holding(tmp_path, "/data").options


def test_a_system_without_proc_has_no_mounts(tmp_path):
    assert mount_holding("/data", read_mounts(str(tmp_path))) is None


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_mount_point_survives_the_kernels_escaping(tmp_path_factory, name):
    escaped = "".join(f"\\{ord(char):03o}" if char in " \t\n\\" else char for char in name)
    root = write_tree(
        tmp_path_factory.getbasetemp() / "escapes", {"proc/self/mountinfo": f"2 1 0:1 / /{escaped} rw - xfs a rw"}
    )
    assert [mount.point for mount in read_mounts(root)] == [f"/{name}"]


def test_a_missing_folder_is_judged_by_its_nearest_parent_through_links(tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to("disk")
    assert nearest_existing(str(tmp_path / "link/a/b")) == str((tmp_path / "disk").resolve())


def test_a_real_tmpfs_is_in_memory_and_shows_its_size_and_inodes(mounts, tmp_path):
    mounts.tmpfs(tmp_path / "a disk", "size=2m,nr_inodes=10")
    script = """
import sys
from torchward.host.disks.mounts import in_memory, space_at
space = space_at(sys.argv[1])
print(in_memory(sys.argv[1]), space.mount, space.total, space.free_inodes)
"""
    result = mounts.run(sys.executable, "-c", script, tmp_path / "a disk/not/yet")
    assert result.stdout == f"True {tmp_path / 'a disk'} {2 << 20} 9\n"


def test_a_folder_holds_its_contents_but_not_a_sibling_whose_name_starts_the_same():
    assert all(is_within(path, folder) for path in ("/data", "/data/a") for folder in ("/", "/data", "/data/"))
    assert not is_within("/data2/a", "/data")


def test_a_path_through_another_processs_root_is_measured_where_it_leads(mounts, tmp_path):
    disk = mounts.tmpfs(tmp_path / "disk", "size=1m")
    assert nearest_existing(f"{disk}/not/yet") == str(disk)
    assert (space_at(f"{disk}/not/yet").total, space_at(f"{disk}/not/yet").mount) == (1 << 20, str(disk))
    assert mount_at(f"{disk}/not/yet").point == str(tmp_path / "disk")
