"""Real processes die of real SIGKILLs, under a cgroup whose files the test writes as the kernel would."""

import os
import subprocess
import sys
import time

import pytest

from tests.diagnosis.reading import GPU, diagnosis_of, diagnosis_under_run, grades, traceback
from torchward.findings import root_cause
from torchward.record.writer import RecordWriter
from torchward.supervisor.watch.monitor import Monitor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")

GB = 10**9
PEER_LOST = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:9921\n"
GPU_OOM = traceback(GPU)
SLURM_KILL = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.\n"
UNKNOWN_SENDER = ("preempted", "possible", "error")


def worker_killed(pid=1):
    return traceback(f"RuntimeError: DataLoader worker (pid {pid}) is killed by signal: Killed.")


def rules_out_memory(findings):
    return any("not for this machine's memory" in finding.summary for finding in findings)


class Samples(RecordWriter):
    """Counts the samples that the monitor takes."""

    taken = 0

    def note(self, kind, **keys):
        self.taken += kind == "sample"


class Machine:
    """A job of two processes on a machine of 64 GB, in a cgroup of 8 GB. `counters` are those that the kernel has."""

    def __init__(self, root, counters):
        self.root, self.counters = root, counters
        self.write("proc/meminfo", "MemTotal: 62500000 kB\nMemAvailable: 50000000 kB\n")
        if "cgroup" in counters:
            self.write("proc/self/cgroup", "0::/job\n")
            self.write("proc/self/mountinfo", "30 20 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n")
            self.write("sys/fs/cgroup/job/memory.max", 8 * GB)
            self.write("sys/fs/cgroup/job/memory.peak", 2 * GB)
        self.use(1 * GB)
        self.count(ours=3, machine=5)
        script = "sleep 600 & echo $!; wait; exec sleep 600"
        self.job = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True)
        self.worker = int(self.job.stdout.readline())
        self.record = Samples.nowhere([])
        self.monitor = Monitor(self.record, None, root=str(root))
        self.monitor.watch(self.job.pid)
        self.sample()

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(str(text))

    def use(self, amount, cache=0):
        self.write("sys/fs/cgroup/job/memory.current", amount + cache)
        self.write("sys/fs/cgroup/job/memory.stat", f"anon {amount}\ninactive_file {cache}\n")

    def count(self, ours, machine, limit_hits=9):
        self.write("sys/fs/cgroup/job/memory.events", f"oom {limit_hits}\noom_kill {ours}\n")
        if "vmstat" in self.counters:
            self.write("proc/vmstat", f"oom_kill {machine}\n")

    def sample(self):
        wanted, warnings = self.record.taken + 1, []
        while self.record.taken < wanted:
            warnings += self.monitor.sample()
            time.sleep(0.02)
        return warnings

    def kill_worker(self):
        os.kill(self.worker, 9)
        while os.path.exists(f"/proc/{self.worker}"):
            time.sleep(0.01)

    def kill_job(self):
        if self.job.returncode is None:
            os.killpg(self.job.pid, 9)
            self.job.communicate()

    def verdict(self, exit_code, *log):
        self.kill_job()
        memory = self.monitor.memory_facts(got_sigkill=exit_code == 137)
        return diagnosis_under_run("".join(log), exit_code, memory=memory).findings


@pytest.fixture
def machine(tmp_path, request):
    machine = Machine(tmp_path, getattr(request, "param", ("cgroup", "vmstat")))
    yield machine
    machine.kill_job()


def test_a_bare_kill_that_the_cgroup_counted_is_certain_with_limit_peak_and_process(machine):
    machine.kill_worker()
    machine.use(7_900_000_000)
    machine.sample()
    machine.count(ours=4, machine=6)
    (finding,) = machine.verdict(137)
    assert grades([finding]) == [("oom-killed", "certain", "error")]
    assert f"(pid {machine.job.pid})" in finding.summary
    assert "the limit is 8.0 GB; the measured peak is 7.9 GB" in finding.details
    assert not rules_out_memory([finding])


@pytest.mark.parametrize(
    ("kernels_peak", "limit_hits", "told"),
    [
        (2 * GB, 9, "no sample came near it, but use can rise quickly between two"),
        (8 * GB, 9, "the measured peak is 8.0 GB"),
        (2 * GB, 10, "the measured peak is 8.0 GB"),
    ],
)
def test_a_kill_between_samples_is_attributed_to_the_cgroups_limit_and_no_stale_sample_is_called_the_peak(
    machine, kernels_peak, limit_hits, told
):
    machine.write("sys/fs/cgroup/job/memory.peak", kernels_peak)
    machine.count(ours=4, machine=6, limit_hits=limit_hits)
    assert f"the limit is 8.0 GB; {told}" in machine.verdict(137)[0].details


def test_a_parent_that_fails_of_its_childs_death_is_not_named_as_killed(machine):
    machine.kill_worker()
    machine.sample()
    machine.count(ours=4, machine=6)
    finding = machine.verdict(1, traceback("KeyError: 'result'"))[0]
    assert finding.cause == "oom-killed"
    assert "pid" not in " ".join([finding.summary, *finding.details])


def test_a_job_that_exits_0_is_told_of_a_killed_child(machine):
    machine.count(ours=4, machine=6)
    machine.kill_worker()
    machine.sample()
    (finding,) = machine.verdict(0)
    assert grades([finding]) == [("oom-killed", "likely", "warning")]
    assert "The job exited 0" in finding.details[0]


def test_a_job_that_goes_on_is_told_once_of_a_kill_even_of_a_process_that_was_never_sampled(machine, monkeypatch):
    monkeypatch.setattr("torchward.supervisor.watch.kills._DYING_SECONDS", 0)
    monkeypatch.setattr("torchward.supervisor.watch.kills._SURVIVED_SECONDS", 0)
    machine.count(ours=4, machine=6)
    warnings = [warning.summary for _ in range(4) for warning in machine.sample()]
    assert warnings == ["The kernel killed a process in the job's cgroup because memory ran out."]


def test_a_counted_kill_of_a_worker_replaces_the_logs_guess_and_keeps_its_line(machine):
    machine.count(ours=4, machine=6)
    machine.kill_worker()
    machine.sample()
    findings = machine.verdict(1, worker_killed(machine.worker), PEER_LOST)
    assert grades(findings) == [("oom-killed", "certain", "error")]
    assert f"sleep (pid {machine.worker})" in findings[0].summary
    assert f"(pid {machine.worker}) is killed" in findings[0].evidence[1].text


def test_no_process_is_named_where_the_log_names_one_that_was_never_sampled(machine):
    machine.count(ours=4, machine=6)
    assert "pid" not in machine.verdict(1, worker_killed(pid=1))[0].summary


@pytest.mark.parametrize(("seen", "root"), [([], "oom-killed"), ([PEER_LOST], "oom-killed"), ([GPU_OOM], "gpu-oom")])
def test_a_counted_kill_that_the_log_missed_explains_consequences_but_not_other_causes(machine, seen, root):
    machine.count(ours=4, machine=6)
    machine.kill_worker()
    machine.sample()
    assert root_cause(machine.verdict(1, *seen)).cause == root


@pytest.mark.parametrize(("exit_code", "seen"), [(137, []), (1, [worker_killed()])])
def test_a_kill_with_memory_ample_is_not_called_oom(machine, exit_code, seen):
    machine.use(1 * GB, cache=7 * GB)
    machine.sample()
    findings = machine.verdict(exit_code, *seen)
    assert grades(findings) == [UNKNOWN_SENDER]
    assert rules_out_memory(findings)


def test_a_kill_in_another_container_is_not_taken_for_ours(machine):
    machine.count(ours=3, machine=6)
    assert root_cause(machine.verdict(137)) is None


def test_a_kill_in_our_cgroup_that_took_none_of_our_processes_is_not_ours(machine, monkeypatch):
    monkeypatch.setattr("torchward.supervisor.watch.kills._DYING_SECONDS", 0)
    machine.count(ours=4, machine=6)
    machine.sample()
    machine.sample()
    assert root_cause(machine.verdict(137)) is None


def test_an_uncounted_kill_at_the_limit_is_possible_since_schedulers_kill_for_memory_too(machine):
    machine.use(7_800_000_000)
    machine.sample()
    assert grades(machine.verdict(137)) == [("oom-killed", "possible", "error"), UNKNOWN_SENDER]


def test_a_kill_that_the_scheduler_reports_in_the_log_is_not_overruled(machine):
    findings = machine.verdict(1, SLURM_KILL)
    assert grades(findings) == grades(diagnosis_of(SLURM_KILL).findings) == [("oom-killed", "certain", "error")]
    assert not rules_out_memory(findings)


def test_a_failure_without_a_kill_is_left_as_it_is(machine):
    machine.use(7_900_000_000)
    machine.sample()
    assert machine.verdict(1, GPU_OOM) == diagnosis_under_run(GPU_OOM).findings


@pytest.mark.parametrize("machine", [["vmstat"]], indirect=True)
def test_the_machines_count_alone_makes_it_likely(machine):
    machine.count(ours=0, machine=6)
    assert grades(machine.verdict(137)) == [("oom-killed", "likely", "error")]


@pytest.mark.parametrize("machine", [[]], indirect=True)
def test_where_nothing_counts_kills_a_guess_with_memory_ample_is_only_possible(machine):
    findings = machine.verdict(1, worker_killed())
    assert grades(findings) == [("oom-killed", "possible", "error"), UNKNOWN_SENDER]
    assert not rules_out_memory(findings)


def test_a_worker_that_vanished_is_settled_by_the_count_either_way(machine):
    log = traceback("RuntimeError: DataLoader worker (pid(s) 41) exited unexpectedly")
    assert [finding.cause for finding in machine.verdict(1, log)] == ["worker-crash", "shm-exhausted"]
    machine.count(ours=4, machine=6)
    assert grades(machine.verdict(1, log))[:2] == [
        ("oom-killed", "certain", "error"),
        ("worker-crash", "likely", "error"),
    ]
