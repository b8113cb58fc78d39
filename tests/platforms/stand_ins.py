"""A FUSE mount of a local folder that refuses what Mountpoint for S3, gcsfuse, CIFS or Google Drive would.

    stand_ins.py KIND STORE MOUNT_POINT [--allow-overwrite] [--allow-delete] [--unnamed]

STORE shows what another machine would see. `STORE.log` gets a line for each upload, and for each file in the trash.
"""

import errno
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import fusepy

_STAT_KEYS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid", "st_mtime", "st_atime", "st_ctime", "st_ino")


def refuse(code):
    raise fusepy.FuseOSError(code)


class Folder(fusepy.Operations):
    """Passes every call on, but has no links and no modes."""

    def __init__(self, store, flags):
        self.store, self.flags = store, flags

    def record(self, *words):
        with open(f"{self.store}.log", "a") as log:
            print(*words, file=log)

    def getattr(self, path, fh=None):
        info = os.lstat(self.store + path) if path else os.fstat(fh)
        return {key: getattr(info, key) for key in _STAT_KEYS}

    def readdir(self, path, fh):
        return [".", "..", *os.listdir(self.store + path)]

    def statfs(self, path):
        return {"f_bsize": 4096, "f_frsize": 4096, "f_blocks": 1 << 40, "f_bavail": 1 << 40, "f_bfree": 1 << 40}

    def mkdir(self, path, mode):
        os.mkdir(self.store + path)

    def rmdir(self, path):
        os.rmdir(self.store + path)

    def create(self, path, mode, fi=None):
        return os.open(self.store + path, os.O_RDWR | os.O_CREAT, 0o644)

    def open(self, path, flags):
        return os.open(self.store + path, os.O_RDWR | flags & os.O_TRUNC)

    def read(self, path, size, offset, fh):
        return os.pread(fh, size, offset)

    def write(self, path, data, offset, fh):
        return os.pwrite(fh, data, offset)

    def truncate(self, path, length, fh=None):
        os.truncate(self.store + path if path else fh, length)

    def release(self, path, fh):
        os.close(fh)

    def unlink(self, path):
        os.unlink(self.store + path)

    def rename(self, old, new):
        os.rename(self.store + old, self.store + new)

    def chmod(self, *arguments):
        pass

    def link(self, *arguments):
        refuse(errno.EPERM)

    chown = chmod
    symlink = link


class Mountpoint(Folder):
    """After `doc/SEMANTICS.md` of mountpoint-s3: a file is written once, in order, and uploaded when it is closed."""

    def __init__(self, store, flags):
        super().__init__(store, flags)
        self.uploads = {}  # By path: the handle, which is that of a local file.
        self.writers, self.readers = set(), {}

    def getattr(self, path, fh=None):
        return super().getattr(None, self.uploads[path]) if path in self.uploads else super().getattr(path, fh)

    def readdir(self, path, fh):
        local = (os.path.basename(name) for name in self.uploads if os.path.dirname(name) == path)
        return list({*super().readdir(path, fh), *local})

    def create(self, path, mode, fi=None):
        self.uploads[path], name = tempfile.mkstemp(dir=os.path.dirname(self.store))
        os.unlink(name)
        self.writers.add(self.uploads[path])
        return self.uploads[path]

    def open(self, path, flags):
        if path in self.uploads:
            refuse(errno.EPERM)
        if flags & os.O_TRUNC and "--allow-overwrite" in self.flags and path not in self.readers.values():
            return self.create(path, 0)
        if flags & (os.O_WRONLY | os.O_TRUNC):
            refuse(errno.EPERM)
        self.readers[fh := os.open(self.store + path, os.O_RDONLY)] = path
        return fh

    def read(self, path, size, offset, fh):
        return refuse(errno.EBADF) if fh in self.writers else super().read(path, size, offset, fh)

    def write(self, path, data, offset, fh):
        if self.uploads.get(path) != fh:
            refuse(errno.EIO if fh in self.writers else errno.EBADF)
        return super().write(path, data, offset, fh) if offset == os.fstat(fh).st_size else refuse(errno.EINVAL)

    def truncate(self, path, length, fh=None):
        if path not in self.uploads:
            refuse(errno.EPERM)

    def fsync(self, path, datasync, fh):
        if self.uploads.get(path) == fh:
            del self.uploads[path]
            shutil.copyfile(f"/proc/self/fd/{fh}", f"{self.store}.part")
            os.makedirs(os.path.dirname(self.store + path), exist_ok=True)
            os.replace(f"{self.store}.part", self.store + path)
            self.record("upload", path, os.fstat(fh).st_size)

    def flush(self, path, fh):
        if fh in self.readers:
            self.readers[fh] = None
        elif os.fstat(fh).st_size:
            self.fsync(path, False, fh)

    def release(self, path, fh):
        self.fsync(path, False, fh)
        self.writers.discard(fh)
        self.readers.pop(fh, None)
        os.close(fh)

    def unlink(self, path):
        if "--allow-delete" not in self.flags or path in self.uploads:
            refuse(errno.EPERM)
        super().unlink(path)
        with suppress(OSError):  # A prefix goes with its last object.
            if os.path.dirname(path).count("/") > 1:
                os.rmdir(os.path.dirname(self.store + path))

    def rename(self, old, new):
        refuse(errno.EPERM if os.path.isdir(self.store + old) else errno.ENOSYS)

    def chmod(self, path, *arguments):
        self.truncate(path, 0)

    chown = chmod


class Gcsfuse(Folder):
    """On a flat bucket, with the default `--rename-dir-limit` of 0."""

    def rename(self, old, new):
        if os.path.isdir(self.store + old) and os.listdir(self.store + old):
            refuse(errno.EMFILE)
        super().rename(old, new)


class Cifs(Folder):
    """After flock(2): a lock is mandatory. `flock` covers the whole file, and any other lock its range of bytes."""

    def __init__(self, store, flags):
        super().__init__(store, flags)
        self.first_handles = {}

    def create(self, path, mode, fi=None):
        fh = super().create(path, mode)
        self.first_handles[os.fstat(fh).st_ino] = fh
        return fh

    def require_unlocked(self, fh, end):
        """FUSE does not tell which handle holds a lock. It is taken to be the one that created the file."""
        inode = os.fstat(fh).st_ino
        locks = (line.split() for line in Path("/proc/locks").read_text().splitlines())
        held = (lock for lock in locks if lock[-3].endswith(f":{inode}") and int(lock[-2]) < end)
        if self.first_handles.get(inode, fh) != fh and any(held):
            refuse(errno.EACCES)

    def read(self, path, size, offset, fh):
        self.require_unlocked(fh, offset + size)
        return super().read(path, size, offset, fh)

    def write(self, path, data, offset, fh):
        self.require_unlocked(fh, offset + len(data))
        return super().write(path, data, offset, fh)


class Drive(Folder):
    """A deleted file goes to the trash, where it counts against the quota."""

    def unlink(self, path):
        self.record("trash", path, os.path.getsize(self.store + path))
        super().unlink(path)


KINDS = {
    "mountpoint": (Mountpoint, {"fsname": "mountpoint-s3"}),
    "gcsfuse": (Gcsfuse, {"fsname": "bucket", "subtype": "gcsfuse"}),
    "cifs": (Cifs, {"fsname": "share", "direct_io": True}),
    "drive": (Drive, {"fsname": "drive", "subtype": "drive"}),
}

if __name__ == "__main__":
    kind, store, mount_point, *flags = sys.argv[1:]
    operations, options = KINDS[kind]
    options = {"fsname": "bucket"} if "--unnamed" in flags else options
    options |= dict.fromkeys(
        ["foreground", "nothreads", "use_ino", "atomic_o_trunc", "hard_remove", "big_writes"], True
    )
    fusepy.FUSE(operations(store, flags), mount_point, attr_timeout=0, entry_timeout=0, **options)
