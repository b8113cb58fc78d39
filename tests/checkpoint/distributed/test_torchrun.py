"""Whole jobs under the real torchrun."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.checkpoint import training
from tests.checkpoint.launching import results
from tests.checkpoint.test_checkpoints import listing
from tests.support.processes import TORCHWARD, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@contextmanager
def started(launcher, folder, interface="lo", **options):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": interface, "GO_ON": f"{folder}.go", "OMP_NUM_THREADS": "1"}
    command = [*map(str, launcher), training.__file__, str(folder), json.dumps(options)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process)


def wait_for_step(process, step):
    assert f"step {step}\n" in iter(process.stdout.readline, "")


def endings(process):
    return [tuple(json.loads(line[5:])) for line in process.stdout if line.startswith("done ")]


@pytest.mark.slow
def test_sigterm_to_torchrun_saves_although_it_kills_the_workers(tmp_path):
    job = {"wrap": "ddp", "workers": 1}
    launcher = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    with started(launcher, tmp_path / "run", job=job, every=None, pause_at=4) as process:
        for _ in range(2):
            wait_for_step(process, 4)
        ranks = psutil.Process(process.pid).children()
        workers = [worker for rank in ranks for worker in rank.children()]
        process.send_signal(signal.SIGTERM)
        while any(worker.status() != psutil.STATUS_ZOMBIE for worker in workers):
            time.sleep(0.05)
        (tmp_path / "run.go").touch()
        process.wait()
    assert listing(tmp_path / "run") == ["step-00000004"]
    _, expected = results(2, training.train, tmp_path / "unstopped", job=job)[0]
    with started([*TORCHWARD, "run", "--", *launcher], tmp_path / "run", job=job) as process:
        assert endings(process) == [(list(range(5, 13)), expected)] * 2
        assert process.wait() == 0


@pytest.fixture
def two_nodes():
    """The command that enters each of two network namespaces of our own, joined by a cable and to nothing else."""

    def namespace(*command):
        holder = subprocess.Popen(
            [*command, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        stack.enter_context(holder)
        if not holder.stdout.readline():
            pytest.skip("needs user and network namespaces")
        return holder.pid, ["nsenter", "-t", str(holder.pid), "-U", "-n", "--preserve-credentials", "--"]

    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("needs util-linux and iproute2")
    with ExitStack() as stack:
        _, first = namespace("unshare", "-Urn")
        pid, second = namespace(*first, "unshare", "-n")
        if run(*first, *f"ip link add cable type veth peer name cable netns {pid}".split()).returncode:
            pytest.skip("needs veth devices")
        for number, node in enumerate((first, second), start=1):
            setup = f"ip addr add 10.0.0.{number}/24 dev cable && ip link set cable up && ip link set lo up"
            run(*node, "sh", "-c", setup, check=True)
        yield first, second


@pytest.mark.slow
def test_two_nodes_lose_one_and_resume(tmp_path, two_nodes):
    @contextmanager
    def both(**options):
        with ExitStack() as stack:
            launchers = [
                [*node, *TORCHRUN, "--nnodes=2", f"--node-rank={rank}", "--master-addr=10.0.0.1"]
                for rank, node in enumerate(two_nodes)
            ]
            yield [stack.enter_context(started(each, tmp_path / "run", "cable", **options)) for each in launchers]

    job = {"wrap": "fsdp"}
    with both(job=job, pause_at=8) as (survivor, lost):
        wait_for_step(lost, 8)
        kill_tree(lost)
        (tmp_path / "run.go").touch()
        assert survivor.wait() != 0
    _, expected = results(2, training.train, tmp_path / "unstopped", job=job)[0]
    with both(job=job) as nodes:
        for node in nodes:
            ((ran, weights),) = endings(node)
            assert ran[0] in (4, 7)  # Step 6 may have been on its way to the disk.
            assert weights == expected
