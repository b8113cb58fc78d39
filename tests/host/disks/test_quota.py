"""The samples are laid out as quota(1) and lfs-quota(1) print them."""

import os

from hypothesis import given
from hypothesis import strategies as st

from torchward.host.disks.mounts import Mount
from torchward.host.disks.quota import Quota, QuotaLimit, parse_quota, read_quotas

HEADER = """\
Disk quotas for user ada (uid 1000):
     Filesystem  blocks   quota   limit   grace   files   quota   limit   grace
"""


def test_a_user_over_the_soft_limit_on_nfs():
    output = HEADER + "10.0.0.5:/home2    1200*   1000    2000 1798761600      31       0       0       0\n"
    assert parse_quota("user", output) == Quota(
        "user", QuotaLimit(1200 << 10, 1000 << 10, 2000 << 10), QuotaLimit(31, None, None)
    )


def test_lustre_wraps_a_long_name_and_brackets_an_unsure_total():
    output = "/lustre/scratch/projects\n      [512]     0    4096     -     99*     90     100 6d23h59m\nSome errors\n"
    assert parse_quota("group", output) == Quota(
        "group", QuotaLimit(512 << 10, None, 4096 << 10), QuotaLimit(99, 90, 100)
    )


def test_a_row_without_limits_or_a_complaint_is_no_quota():
    assert parse_quota("user", HEADER + "/dev/sda1 77 0 0 0 5 0 0 0\n") is None
    assert parse_quota("user", "quota: Mountpoint (or device) / not found or has no quota enabled.\n") is None


@given(st.text("0123456789 *[]-\nd/"))
def test_any_output_gives_a_quota_with_a_limit_or_none(output):
    quota = parse_quota("user", output)
    assert quota is None or any((quota.bytes.soft, quota.bytes.hard, quota.files.soft, quota.files.hard))


def test_lustre_is_asked_for_the_user_and_for_the_folders_group(tmp_path, monkeypatch):
    (tmp_path / "lfs").write_text('#!/bin/sh\necho "$5 1 0 $4 - 1 0 9 -"\n')
    (tmp_path / "lfs").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    mount = Mount(2, 1, "/", "/lustre", "lustre", "mgs:/fs", frozenset())
    limits = {quota.owner: quota.bytes.hard for quota in read_quotas(mount, group=77)}
    assert limits == {"user": os.geteuid() << 10 or None, "group": 77 << 10}
    assert read_quotas(Mount(2, 1, "/", "/home", "nfs", "filer:/home", frozenset()), group=77) == []
