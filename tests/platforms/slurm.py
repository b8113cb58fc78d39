"""A real Slurm in namespaces of its own, from Debian's packages.

Jobs run on `n1` and `n2`. Each partition in `PREEMPTIBLE` has one more node to itself, so that a test can preempt its
own job and no other. Slurm's usual `proctrack/cgroup` would need the host's cgroups, so this one follows parent pids.
"""

import shlex

from tests.platforms.namespaces import Namespaces, wait_for
from tests.platforms.prerequisites import cached, unpack_debian

PREEMPTIBLE = {
    "graceful": "PreemptMode=CANCEL GraceTime=150",
    "sudden": "PreemptMode=CANCEL",
    "requeuing": "PreemptMode=REQUEUE",
}
NODES = ["n1", "n2", *PREEMPTIBLE]

_SETTINGS = """
ClusterName=test
SlurmctldHost=n1(127.0.0.1)
SlurmUser=root
StateSaveLocation=/run/slurm/controller
SlurmctldPidFile=/run/slurm/controller.pid
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
SchedulerParameters=batch_sched_delay=0,sched_interval=1
# A requeued job may not start until its old credentials have expired.
AuthInfo=cred_expire=10
MessageTimeout=60
KillWait=60
MinJobAge=3600
ReturnToService=2
PartitionName=main Nodes=n1,n2 Default=YES PreemptMode=OFF
"""


@cached
def slurm_packages(folder):
    unpack_debian(folder, "slurmctld", "slurmd", "slurm-client", "munge")
    for daemon in ("slurmctld", "slurmd", "slurmstepd"):  # Debian makes these links when it installs the packages.
        (folder / "usr/sbin" / daemon).symlink_to(f"{daemon}-wlm")


class Slurm(Namespaces):
    """The cluster. Its settings and the daemons' logs are in `folder`."""

    def __init__(self, folder, env=None):
        packages = slurm_packages()
        super().__init__({"SLURM_CONF": folder / "slurm.conf", **(env or {})})
        try:
            self._configure(folder)
            self.overlay(packages / "usr")
            self._start_daemons(folder)
        except BaseException:
            self.close()
            raise

    def _configure(self, folder):
        nodes = [
            f"NodeName={name} NodeAddr=127.0.0.1 Port={17000 + index} CPUs={1 if name in PREEMPTIBLE else 64}"
            for index, name in enumerate(NODES)
        ]
        partitions = [f"PartitionName={name} Nodes={name} {mode}" for name, mode in PREEMPTIBLE.items()]
        urgent = f"PartitionName=urgent Nodes={','.join(PREEMPTIBLE)} PriorityTier=2 PreemptMode=OFF"
        (folder / "slurm.conf").write_text("\n".join([*nodes, _SETTINGS, *partitions, urgent, ""]))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Unlike v2, it does nothing until it is used.
        (folder / "hosts").write_text(f"127.0.0.1 localhost {' '.join(NODES)}\n")

    def _start_daemons(self, folder):
        self.shell(f"""
            hostname n1
            ip address add 127.0.0.2/8 dev lo  # With only 127.0.0.1, getaddrinfo finds no IPv4.
            mount --bind {shlex.quote(str(folder / "hosts"))} /etc/hosts
            mount -t tmpfs tmpfs /sys/fs/cgroup
            mount -t tmpfs tmpfs /run
            mkdir -p /run/munge /run/slurm/{{controller,{",".join(NODES)}}}
            mungekey --create --keyfile /run/munge/key
        """)
        files = [f"--{name}-file=/run/munge/{name}" for name in ("key", "seed", "pid")]
        self.start("munged", "--foreground", "--force", *files, log=folder / "munged.log")
        wait_for(lambda: self.run("munge", "--no-input").returncode == 0, "munged")
        self.start("slurmctld", "-D", log=folder / "slurmctld.log")
        for node in NODES:
            daemon = f"hostname {node} && exec slurmd -D -N {node}"
            self.start("unshare", "--uts", "sh", "-c", daemon, log=folder / f"{node}.log")
        wait_for(lambda: set(self.run("sinfo", "-hNt", "idle", "-o", "%N").stdout.split()) == set(NODES), "the nodes")

    def submit(self, folder, script, *options):
        """Submit a batch script in `folder`, and return the job's id. Its output is `slurm-ID.out` there."""
        (folder / "job.sh").write_text(f"#!/bin/bash\n{script}\n")
        return self.shell(shlex.join(["sbatch", "--parsable", *options, "job.sh"]), cwd=folder).strip()

    def field(self, job, name):
        """Return one of squeue's fields for a job, such as `State` or `RestartCnt`."""
        return self.shell(f"squeue --noheader --states=all --jobs={job} --Format={name}").strip()

    def preempt(self, partition):
        self.shell(f"sbatch --partition=urgent --nodelist={partition} --output=/dev/null --wrap=true")
