"""Absurd files meet a stated limit under a memory cap, and large healthy ones do not."""

import json
import resource
import struct
import zipfile

import pytest
import torch

from tests.formats import samples
from tests.formats.samples import verdict_on
from tests.support.processes import torchward

MEMORY_CAP = 600 << 20


def with_pickle(pickle, compression=zipfile.ZIP_STORED):
    return samples.zip_of({"a/data.pkl": b"\x80\x02" + pickle, "a/version": b"3\n"}, compression)


def with_header(header):
    return struct.pack("<Q", len(header)) + header


def storage(count):
    return b"(X\7\0\0\0storagectorch\nFloatStorage\nX\1\0\0\x000X\3\0\0\0cpu" + count + b"tQ"


def doubling(levels):
    """A list of the last list, twice, again and again: 2**levels ways lead to one storage."""
    return storage(b"K\1") + b"q\0" + b"".join(b"](h%ch%ceq%c" % (n, n, n + 1) for n in range(levels)) + b"."


def claiming(field_offset, value):
    data = bytearray(samples.zip_bytes(1))
    for offset in field_offset:
        struct.pack_into("<Q", data, data.rindex(b"PK\6\6") + offset, value)
    return bytes(data)


def inflating():
    data = bytearray(with_pickle(b"N.", zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.index(b"PK\1\2") + 24, 0xF0000000)
    return bytes(data)


ABSURD = {
    "memo index": (lambda: with_pickle(b"Nr\xff\xff\xff\xff."), "unknown", "limit"),
    "marks": (lambda: with_pickle(b"(" * 5_000_000), "unknown", "limit of 10,000 levels"),
    "open lists": (lambda: with_pickle(b"]" * 5_000_000), "unknown", "limit of 1,000,000"),
    "globals": (lambda: with_pickle(b"".join(b"cm\n%d\n0" % n for n in range(300_000))), "unknown", "limit"),
    "deflated pickle": (lambda: with_pickle(b"N0" * (40 << 20), zipfile.ZIP_DEFLATED), "unknown", "limit of 64 MiB"),
    "zip bomb": (inflating, "unknown", "limit"),
    "string length": (lambda: with_pickle(b"\x8d" + b"\xff" * 8 + b"."), "damaged", "pickle"),
    "storage size": (lambda: with_pickle(storage(b"\x8a\x08" + b"\x7f" * 8) + b"."), "damaged", "data/0"),
    "deep key": (lambda: with_pickle(b"})" + b"\x85" * 100_000 + storage(b"K\1") + b"s."), "damaged", "data/0"),
    "doubling": (lambda: with_pickle(doubling(200)), "damaged", "data/0"),
    "record count": (lambda: claiming([24, 32], 1 << 60), "damaged", "directory"),
    "directory size": (lambda: claiming([40], 1 << 60), "damaged", "directory"),
    "header length": (lambda: b"\xff" * 8 + b'{"a":{"data_offsets"', "damaged", "limit of 100,000,000"),
    "header nesting": (lambda: with_header(b'{"a":' + b"[" * 500_000), "unknown", "limit"),
    "header values": (lambda: with_header(b'{"a":[' + b"[]," * 9_000_000 + b"1]}"), "unknown", "limit"),
    "shape": (
        lambda: with_header(b'{"a":{"dtype":"U8","shape":[%d,%d],"data_offsets":[0,1]}}' % (1 << 63, 1 << 63)),
        "damaged",
        "shapes",
    ),
}


@pytest.mark.parametrize("name", ABSURD)
def test_an_absurd_file_gets_a_clear_answer_under_a_memory_cap(tmp_path, name):
    make, verdict, words = ABSURD[name]
    path = tmp_path / "model.pt"
    path.write_bytes(make())
    capped = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))}
    done = torchward("repair", path, "-o", tmp_path / "out.pt", "--partial", "--json", **capped)
    [result] = json.loads(done.stdout)["results"]
    assert result["verdict"] == verdict
    assert words in result["summary"]


def test_long_lists_and_strings_are_no_limit():
    obj = {"losses": [0.25] * 3_000_000, "text": "x" * (70 << 20), "w": torch.ones(1)}
    assert verdict_on(samples.zip_bytes(obj)).verdict == "ok"
