"""Debian's kernel under qemu, emulated, with no network. It sees the host's files read-only, and has its own /mnt."""

import compileall
import json
import platform
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.platforms.prerequisites import cached, call, require, unpack_debian
from tests.support.processes import ROOT

_MODULES = "virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 quota_v2 loop nfsd nfsv3 nfsv4"
_PATIENCE_SECONDS = 1500  # `import torch` takes over a minute on a core of its own.


@cached
def guest_programs(folder):
    unpack_debian(folder, "qemu-system-x86", "busybox-static", "kmod", "e2fsprogs", "quota", "nfs-kernel-server")


@cached
def guest_kernel(folder):
    plan = call("apt-cache", "depends", "linux-image-amd64").split()
    unpack_debian(folder, plan[plan.index("Depends:") + 1], dependencies=False)
    (version,) = (path.name for path in folder.glob("lib/modules/*"))
    call("bash", "-c", 'exec -a depmod "$@"', "-", guest_programs() / "bin/kmod", "-b", folder, version)


def program_environment():
    """Return the settings under which the unpacked programs run, on the host and in the guest."""
    root = guest_programs()
    folders = [f"{prefix}/{name}" for prefix in ("", root) for name in ("usr/bin", "usr/sbin", "bin", "sbin")]
    libraries = [f"{root}/{name}/x86_64-linux-gnu" for name in ("lib", "usr/lib")]
    return {"PATH": ":".join(folders), "LD_LIBRARY_PATH": ":".join(libraries)}


def _build_initrd(folder):
    kernel, programs, tree = guest_kernel(), guest_programs(), folder / "initrd.d"
    (version,) = (path.name for path in kernel.glob("lib/modules/*"))
    modprobe = ["bash", "-c", 'exec -a modprobe "$@"', "-", programs / "bin/kmod", "-d", kernel, "-S", version]
    plan = call(*modprobe, "--show-depends", "--all", *_MODULES.split()).split()
    for name in ("bin", "modules"):
        (tree / name).mkdir(parents=True)
    for number, module in enumerate(dict.fromkeys(word for word in plan if word.endswith(".ko"))):
        if "intel" not in Path(module).name:  # The emulated processor may lack its instructions.
            shutil.copy(module, tree / f"modules/{number:03}-{Path(module).name}")
    shutil.copy(programs / "bin/busybox", tree / "bin")
    Path(shutil.copy(Path(__file__).with_name("init.sh"), tree / "init")).chmod(0o755)
    call("sh", "-c", "find . | bin/busybox cpio -o -H newc > ../initrd", cwd=tree)
    return folder / "initrd"


class Guest:
    """A running guest. Each of `disks` is an image, which it sees as /dev/vda, /dev/vdb and so on."""

    def __init__(self, *disks):
        require(sys.platform == "linux" and platform.machine() == "x86_64", "Linux on x86-64")
        with ExitStack() as cleanup:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
            compileall.compile_dir(ROOT / "src", quiet=1)  # The guest could not keep what it compiles.
            settings = program_environment() | {"HOME": "/run/home", "TMPDIR": "/var/tmp", "LANG": "C.UTF-8"}
            agent = ["env", "-C", ROOT, *map("=".join, settings.items()), f"PYTHONPATH={ROOT}", sys.executable]
            (folder / "start").write_text(shlex.join(map(str, [*agent, "-m", "tests.platforms.guest.agent"])))
            ours, theirs = map(cleanup.enter_context, socket.socketpair())
            ours.settimeout(_PATIENCE_SECONDS)
            self._port, self._console = cleanup.enter_context(ours.makefile("rw")), folder / "console"
            self.process = self._start_qemu(folder, theirs, disks)
            cleanup.callback(self.process.wait)
            cleanup.callback(self.process.kill)
            theirs.close()
            self._answer()
            self.close = cleanup.pop_all().close

    def _start_qemu(self, folder, port, disks):
        root = guest_programs()
        command = [
            *("setpriv", "--pdeathsig", "KILL", root / "usr/bin/qemu-system-x86_64"),
            *("-L", root / "usr/share/qemu", "-L", root / "usr/share/seabios", "-nodefaults", "-display", "none"),
            *("-accel", "tcg", "-cpu", "Nehalem", "-m", "1500", "-no-reboot"),
            *("-kernel", *guest_kernel().glob("boot/vmlinuz-*"), "-initrd", _build_initrd(folder)),
            *("-append", f"console=ttyS0 quiet panic=-1 mitigations=off START={folder}/start"),
            *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
            *("-serial", "stdio", "-chardev", f"socket,id=agent,fd={port.fileno()}", "-serial", "chardev:agent"),
            *(word for disk in disks for word in ("-drive", f"file={disk},format=raw,if=virtio")),
        ]
        with self._console.open("w") as console:
            return subprocess.Popen(
                list(map(str, command)),
                env=program_environment() | {"QEMU_MODULE_DIR": f"{root}/usr/lib/x86_64-linux-gnu/qemu"},
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                pass_fds=[port.fileno()],
            )

    def call(self, function, *arguments):
        """Run `module:function` of this folder in a new process of the guest. Arguments and result travel as JSON."""
        module, name = function.split(":")
        print(json.dumps([f"tests.platforms.guest.{module}", name, arguments]), file=self._port, flush=True)
        return self._answer()

    def run(self, script):
        """Run a bash script in the guest, and capture its text."""
        return subprocess.CompletedProcess(script, **self.call("agent:shell", script))

    def shell(self, script):
        """Run a bash script that must succeed, and return its output."""
        done = self.run(f"set -eu\n{script}")
        assert done.returncode == 0, f"{script}\n{done.stdout}{done.stderr}"
        return done.stdout

    def _answer(self):
        line = self._port.readline()
        assert line, f"the guest has stopped:\n{self._console.read_text(errors='replace')[-3000:]}"
        answer = json.loads(line)
        assert "error" not in answer, answer["error"]
        return answer["result"]
