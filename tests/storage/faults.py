"""Fail each system call of a write in turn, and replay the calls up to each point as a power loss."""

import itertools
import os
import stat
import threading
from contextlib import contextmanager, suppress

import pytest

from torchward.storage import syscalls

CALLS = [name for name in syscalls.__all__ if callable(getattr(syscalls, name))]
TORN = b"<written, but not synced: a power loss may leave anything>"


@contextmanager
def intercepted(around):
    """Pass every call of the seam through `around(name, call, arguments)`, one at a time."""
    lock = threading.RLock()

    def intercept(name, call):
        def intercepting(*arguments):
            with lock:
                return around(name, call, arguments)

        return intercepting

    with pytest.MonkeyPatch.context() as patch:
        for name in CALLS:
            patch.setattr(syscalls, name, intercept(name, getattr(syscalls, name)))
        yield


def each_failure(prepare, action, error):
    """Run `action` once per call that it makes, with that call raising `error`. Yields (call, what was raised)."""
    for index in itertools.count():
        prepare()
        failed, raised = _fail_at(index, action, error)
        if failed is None:
            assert index > 0, "the action made no call through the seam"
            assert raised is None
            return
        yield failed, raised


def _fail_at(index, action, error):
    calls, failed = itertools.count(), []

    def around(name, call, arguments):
        if next(calls) != index:
            return call(*arguments)
        failed.append(name)
        if name == "close":  # Linux frees the descriptor even when close fails.
            call(*arguments)
        raise type(error)(*error.args)

    raised = None
    with intercepted(around):
        try:
            action()
        except (type(error), OSError) as caught:
            raised = caught
    return next(iter(failed), None), raised


def power_losses(folder, action):
    """Every (finished, {relative path: bytes}) that a power loss during or after `action` may leave in `folder`.

    All that POSIX promises is assumed, and no more: a file's bytes last only once it is synced, and a folder may come
    back as it was at any moment since its own last sync.
    """
    disk = _Disk(folder)
    outcomes = []

    def around(name, call, arguments):
        result = call(*arguments)
        disk.observe(synced=arguments[0] if name == "fsync" else None)
        outcomes.extend((False, tree) for tree in disk.trees())
        return result

    try:
        with intercepted(around):
            action()
        disk.observe()
        return outcomes + [(True, tree) for tree in disk.trees()]
    finally:
        disk.close()


class _Disk:
    def __init__(self, folder):
        self.held = {}  # An open descriptor keeps an inode readable, and its number from being reused.
        self.listings = {}
        self.synced = {}
        self.root = self.hold(folder)
        self.observe()
        for inode in self.held:
            self.sync(inode)

    def hold(self, path, parent=None):
        inode = os.stat(path, dir_fd=parent).st_ino
        if inode not in self.held:
            self.held[inode] = os.open(path, os.O_RDONLY, dir_fd=parent)
            if stat.S_ISDIR(os.fstat(self.held[inode]).st_mode):
                self.listings[inode] = [{}]
                self.list(inode)
        return inode

    def list(self, inode):
        fd = self.held[inode]
        listing = {name: self.hold(name, fd) for name in os.listdir(fd)}
        if listing != self.listings[inode][-1]:
            self.listings[inode].append(listing)

    def read(self, inode):
        return os.pread(self.held[inode], os.fstat(self.held[inode]).st_size, 0)

    def sync(self, inode):
        if inode in self.listings:
            del self.listings[inode][:-1]
        else:
            self.synced[inode] = self.read(inode)

    def observe(self, synced=None):
        for inode in list(self.listings):
            self.list(inode)
        if synced is not None:
            info = os.fstat(synced)
            if info.st_ino in self.held or not stat.S_ISDIR(info.st_mode):
                self.sync(self.hold(f"/proc/self/fd/{synced}"))

    def trees(self, inode=None, path=""):
        inode = inode or self.root
        if inode not in self.listings:
            synced = self.synced.get(inode, b"")
            return [{path: synced if synced == self.read(inode) else TORN}]
        return [
            {name: data for part in parts for name, data in part.items()}
            for listing in self.listings[inode]
            for parts in itertools.product(*(self.trees(i, os.path.join(path, n)) for n, i in listing.items()))
        ]

    def close(self):
        for fd in self.held.values():
            os.close(fd)


def held_open(folder):
    """What this process has open of `folder`. Other descriptors come and go with earlier tests' garbage."""
    targets = []
    for fd in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            targets.append(os.readlink(f"/proc/self/fd/{fd}"))
    return [target for target in targets if f"{target}/".startswith(f"{os.path.realpath(folder)}/")]
