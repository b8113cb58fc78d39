"""FUSE mounts for a `forked` test: real rclone, and the stand-ins. They end with the test's process group."""

import ctypes
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.platforms.namespaces import wait_for
from tests.platforms.prerequisites import cached, call, require, require_root, unpack_debian

_CLONE_NEWNS = 0x20000


@cached
def fuse_root(folder):
    unpack_debian(folder, "rclone", "fuse3", "libfuse3-3", "libfuse2", "python3-fusepy", dependencies=False)


def require_fuse():
    require_root()
    require(os.path.exists("/dev/fuse"), "/dev/fuse")
    fuse_root()


@dataclass(frozen=True)
class Mounted:
    """`path` is the mount point, and `store` is the folder that stands for the bucket."""

    path: Path
    store: Path

    def stored(self):
        return sorted(str(path.relative_to(self.store)) for path in self.store.rglob("*") if path.is_file())

    def logged(self, event):
        """The name and size of each `upload`, or of each file in the `trash`."""
        lines = (line.split() for line in Path(f"{self.store}.log").read_text().splitlines())
        return [(name.lstrip("/"), int(size)) for kind, name, size in lines if kind == event]


def mount(folder, description):
    """Mount `rclone OPTIONS...`, or a stand-in with its flags, for this process and its children alone."""
    assert ctypes.CDLL(None).unshare(_CLONE_NEWNS) == 0
    call("mount", "--make-rprivate", "/")
    root, (kind, *flags) = fuse_root(), description.split()
    mounted = Mounted(folder / "mount", folder / "store")
    mounted.path.mkdir()
    mounted.store.mkdir()
    libraries = next(root.rglob("libfuse.so.2")).parent
    environment = {
        "PATH": f"{root}/bin:{root}/usr/bin:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": str(libraries),
        "FUSE_LIBRARY_PATH": str(libraries / "libfuse.so.2"),
        "PYTHONPATH": str(root / "usr/lib/python3/dist-packages"),
    }
    if kind == "rclone":
        options = ["--config", os.devnull, "--cache-dir", folder / "cache", *flags]
        command = [root / "usr/bin/rclone", "mount", mounted.store, mounted.path, *options]
    else:
        command = [sys.executable, "-S", Path(__file__).with_name("stand_ins.py"), kind, mounted.store, mounted.path]
        command += flags
    with open(folder / "mount.log", "wb") as log:
        server = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    wait_for(lambda: os.path.ismount(mounted.path) or server.poll() is not None, "the mount")
    assert server.poll() is None, (folder / "mount.log").read_text()
    return mounted
