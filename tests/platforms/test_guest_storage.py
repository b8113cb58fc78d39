"""Quotas, NFS and power cuts, on a real kernel."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import torchward
from tests.platforms.guest.machine import Guest, program_environment
from tests.platforms.guest.saves import SAVED_VERSIONS, version_in
from tests.platforms.namespaces import wait_for
from tests.platforms.prerequisites import call

pytestmark = pytest.mark.timeout(1800)

CAUSES = {"quota": "disk-quota", "nfs3": "disk-full", "nfs4": "disk-full", "nfs4-quota": "disk-quota"}
GUARDED, LIBRARY = ["torch.save", "open"], ["torchward.save", "Checkpoints"]
SMALL, OVER_HALF, TOO_LARGE = 500_000, 1_800_000, 5_000_000


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    path = tmp_path_factory.mktemp("guest") / "disk.img"
    call("mkfs.ext4", "-qF", path, "64M", env=program_environment())
    return path


@pytest.fixture(scope="module")
def guest(image):
    machine = Guest(image)
    try:
        machine.shell(Path(__file__).with_name("guest").joinpath("disks.sh").read_text())
        machine.shell("mkdir /mnt/disk; mount /dev/vda /mnt/disk")
        yield machine
    finally:
        machine.close()


@pytest.mark.parametrize("writer", GUARDED + LIBRARY)
@pytest.mark.parametrize("disk", CAUSES)
def test_a_save_that_cannot_fit_names_the_cause_and_leaves_the_old_file_whole(guest, disk, writer):
    error, versions = guest.call("saves:overwrite", writer, disk, OVER_HALF, TOO_LARGE, True)
    assert f"{CAUSES[disk]} (certain)" in error
    assert versions == [1]


@pytest.mark.parametrize("writer", ["torch.save", "torchward.save"])
@pytest.mark.parametrize("disk", CAUSES)
def test_the_old_file_stays_whole_where_no_other_disk_can_hold_a_copy(guest, disk, writer):
    error, versions = guest.call("saves:overwrite", writer, disk, OVER_HALF, TOO_LARGE, False)
    assert f"{CAUSES[disk]} (certain)" in error
    assert versions == [1]


@pytest.mark.parametrize("writer", GUARDED)
@pytest.mark.parametrize("disk", CAUSES)
def test_a_save_that_fits_only_in_the_old_ones_place_works_as_in_plain_torch(guest, disk, writer):
    assert guest.call("saves:overwrite", writer, disk, OVER_HALF, OVER_HALF + 9999, True) == [None, [2]]


@pytest.mark.parametrize("writer", LIBRARY)
@pytest.mark.parametrize("disk", CAUSES)
def test_a_save_that_fits_replaces_the_old_one(guest, disk, writer):
    assert guest.call("saves:overwrite", writer, disk, SMALL, SMALL, True) == [None, [2]]


def test_plain_torch_loses_the_old_file_there(guest):
    error, versions = guest.call("saves:overwrite", "unguarded", "quota", OVER_HALF, TOO_LARGE, True)
    assert error and versions == [None]


def power_cuts(guest, image, writer, folder, cuts=5):
    """Yield the last version that was reported as saved, and the newest good one on the disk, for each power cut.

    A copy of the image of a stopped guest is what a power cut would leave: all that its kernel has cached is missing.
    """
    pid, saved = guest.call("saves:start_saving", writer, f"/mnt/disk/{writer}"), 0

    def newer_version():
        last = int(guest.shell(f"tail -n 1 {SAVED_VERSIONS}") or 0)
        return last > saved and last

    for number in range(cuts):
        saved = wait_for(newer_version, "a save", timeout=600)
        guest.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, guest.process.pid, os.WSTOPPED)
        copy = shutil.copy(image, folder / "cut.img")
        guest.process.send_signal(signal.SIGCONT)
        subprocess.run(["e2fsck", "-y", "-E", "journal_only", copy], env=program_environment(), capture_output=True)
        (files := folder / str(number)).mkdir()
        call("debugfs", "-R", f"rdump /{writer} {files}", copy, env=program_environment())
        try:
            newest = torchward.latest(files / writer)
        except torchward.DamagedCheckpoint:
            newest = None
        yield saved, version_in(newest) if newest else 0
    guest.shell(f"kill -9 {pid}")


@pytest.mark.parametrize("writer", ["torch.save", *LIBRARY])
def test_a_save_that_has_returned_survives_a_power_cut(guest, image, writer, tmp_path):
    outcomes = list(power_cuts(guest, image, writer, tmp_path))
    assert all(found >= saved for saved, found in outcomes), outcomes


def test_plain_torchs_save_does_not_survive_one(guest, image, tmp_path):
    outcomes = list(power_cuts(guest, image, "unguarded", tmp_path))
    assert any(found < saved for saved, found in outcomes), outcomes
