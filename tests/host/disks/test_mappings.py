"""macOS is a stand-in here: a `proc_pidinfo` that fills the structure of xnu's `sys/proc_info.h`."""

import ctypes
import mmap
import os

import pytest

from torchward.host.disks import mappings


class RegionWithPathInfo(ctypes.Structure):
    _fields_ = [
        ("protections_and_flags", ctypes.c_uint32 * 4),
        ("offset", ctypes.c_uint64),
        ("counters", ctypes.c_uint32 * 14),
        ("address", ctypes.c_uint64),
        ("size", ctypes.c_uint64),
        ("dev", ctypes.c_uint32),
        ("mode_and_nlink", ctypes.c_uint16 * 2),
        ("ino", ctypes.c_uint64),
        ("uid_and_gid", ctypes.c_uint32 * 2),
        ("times_size_and_blocks", ctypes.c_int64 * 10),
        ("blksize_flags_gen_and_rdev", ctypes.c_uint32 * 4),
        ("spare", ctypes.c_int64 * 2),
        ("type_pad_and_fsid", ctypes.c_int32 * 4),
        ("path", ctypes.c_char * 1024),
    ]


def macos_with(regions):
    def proc_pidinfo(pid, flavor, address, buffer, size):
        assert (pid, flavor, size) == (os.getpid(), 8, ctypes.sizeof(RegionWithPathInfo))
        for start, length, inode in regions:
            if start + length > address:
                buffer.raw = bytes(RegionWithPathInfo(address=start, size=length, ino=inode))
                return size
        return 0

    return proc_pidinfo


@pytest.mark.parametrize(("inode", "expected"), [(11, True), (77, True), (12, False)])
def test_macos_shows_each_mapped_file(inode, expected):
    regions = [(0x1000, 0x1000, 11), (0x2000, 0x4000, 0), (1 << 40, 0x1000, 77)]
    assert mappings.is_in_a_region(inode, macos_with(regions)) is expected


def test_a_file_is_taken_for_mapped_if_macos_does_not_tell():
    assert mappings.is_in_a_region(12, macos_with([]))


def test_a_file_is_mapped_until_its_mapping_is_closed(tmp_path):
    (path := tmp_path / "model.pt").write_bytes(b"x")
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
        assert mappings.is_mapped(path.stat())
    assert not mappings.is_mapped(path.stat())
