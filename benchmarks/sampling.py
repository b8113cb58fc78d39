"""What sampling costs `run`, as a part of one core, for a job of 1 process and of 64 forked workers.

    python benchmarks/sampling.py [SECONDS]

The monitor is called as `run` calls it, five times a second, with a save each five seconds. The processor time of
all its threads is counted, kernel included, so other work on the machine matters little. The peer is one plain psutil
sweep: `children(recursive=True)`, then each process's shared-out memory and its descriptors.
"""

import os
import subprocess
import sys
import tempfile
import time

import psutil
from timing import print_ratios, race

from torchward.record.reading.reader import find_journal, read_run
from torchward.record.writer import RecordWriter
from torchward.supervisor.watch.monitor import Monitor

JOB = """
import os, sys
data = bytearray(b"x") * 1_000_000_000
files = [open(os.devnull) for _ in range(50)]
for _ in range(int(sys.argv[1])):
    if not os.fork():
        sys.stdin.read()
        os._exit(0)
print(flush=True)
sys.stdin.read()
"""
WARM_UP_SECONDS = 10


def monitor_job(pid, seconds):
    """Processor seconds in the warm-up and after it, and the seconds between samples."""
    with tempfile.TemporaryDirectory() as folder:
        record = RecordWriter(folder, ["job"])
        monitor = Monitor(record, folder)

        def loop(seconds):
            began = time.process_time()
            for tick in range(seconds * 5):
                if tick % 25 == 24:
                    path = os.path.join(folder, f"model_{tick}.pt")
                    record.note("checkpoint", path=path, bytes=10**9, seconds=1.0, rank=0)
                    monitor.saved(path, 10**9, 1.0)
                monitor.sample()
                time.sleep(0.2)
            return time.process_time() - began

        monitor.watch(pid)
        first, later = loop(WARM_UP_SECONDS), loop(seconds)
        record.finish({"schema": 1, "findings": [], "exception": None, "exit_code": 0, "attempts": []})
        run = read_run(find_journal(folder))
    samples = [s for s in run.of_kind("sample") if "job-memory" in s["gauges"]]
    return first, later, seconds / sum(s["time"] > run.ended - seconds for s in samples)


def processor_seconds(work):
    def contender():
        began = time.process_time()
        work()
        return time.process_time() - began

    return contender


def plain_sweep(pid):
    job = psutil.Process(pid)
    return [(process.memory_full_info().pss, process.num_fds()) for process in (job, *job.children(recursive=True))]


def main(seconds):
    for workers in (0, 64):
        command = [sys.executable, "-c", JOB, str(workers)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
            job.stdout.readline()
            first, later, interval = monitor_job(job.pid, seconds)
            print(f"{workers} workers: {later / seconds:.2%} of one core, a sample each {interval:.1f} s")
            print(f"  processor time in the first {WARM_UP_SECONDS} s: {first:.2f} s")
            costs = race({"a plain psutil sweep": processor_seconds(lambda: plain_sweep(job.pid))}, rounds=3)
            print_ratios("  one sample", {"torchward": later / seconds * interval, **costs}, "a plain psutil sweep")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 60)
