"""Two nodes whose own names resolve to loopback, as Debian and Ubuntu set them up."""

import sys

import pytest

from tests.platforms.namespaces import Namespaces
from tests.platforms.prerequisites import call

# The job's own group finds its interface, as NCCL does. torchward's groups get no such help.
JOB = """
import datetime, os, torch, torchward
os.environ["GLOO_SOCKET_IFNAME"] = "wire"
torch.distributed.init_process_group("gloo", timeout=datetime.timedelta(seconds=100))
del os.environ["GLOO_SOCKET_IFNAME"]
state = {"total": 0}
for total in (2, 4):
    with torchward.Checkpoints("ckpt") as checkpoints:
        for step in checkpoints.steps(state, total):
            state["total"] += step
print(f"result {state['total']} {os.environ.get('GLOO_SOCKET_IFNAME')}")  # One write, since the ranks share a log.
"""


@pytest.mark.parametrize(("network", "master"), [("10.9.0.{}/24", "node1"), ("fd09::{}/64 nodad", "fd09::1")])
def test_checkpoints_reach_the_other_node_by_the_way_to_master_addr(tmp_path, network, master):
    with Namespaces() as first, Namespaces() as second:
        call(*f"ip link add name wire netns {first.pid} type veth peer name wire netns {second.pid}".split())
        ranks = []
        for number, node in enumerate((first, second), start=1):
            hosts = f"127.0.0.1 localhost\n127.0.1.1 node{number}\n" + "10.9.0.1 node1\n" * (node is second)
            (tmp_path / f"hosts{number}").write_text(hosts)
            node.shell(f"""
                hostname node{number}
                mount --bind {tmp_path}/hosts{number} /etc/hosts
                ip link add decoy type veth peer name decoy2
                ip address add 192.168.9.1/24 dev decoy
                ip link set dev decoy up
                ip address add {network.format(number)} dev wire
                ip link set dev wire up
            """)
            env = {"MASTER_ADDR": master, "MASTER_PORT": 29500, "WORLD_SIZE": 2, "RANK": number - 1}
            ranks.append(node.start(sys.executable, "-c", JOB, log=tmp_path / "log", cwd=tmp_path, env=env))
        codes = [rank.wait(300) for rank in ranks]
    output = (tmp_path / "log").read_text()
    assert (codes, output.count("result 10 None")) == ([0, 0], 2), output
