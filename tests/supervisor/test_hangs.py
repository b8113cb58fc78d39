import re
import sys

import pytest

from tests.supervisor.jobs import alive
from torchward.supervisor.watch.progress.stacks import Stack, as_text

pytestmark = pytest.mark.slow

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


def test_hung_ranks_show_their_stacks_in_groups(jobs):
    job = """
        import torch.distributed as dist

        def never_arrives():
            time.sleep(600)

        dist.init_process_group("gloo")
        print(os.getpid(), flush=True)
        if dist.get_rank() == 2:
            never_arrives()
        dist.barrier()
    """
    command = [*TORCHRUN, "--nproc-per-node", 3, jobs.script(job)[1]]
    result = jobs.run(command, "--hang-timeout", "6s", env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.returncode != 0
    assert jobs.answer == ("hang", "certain", "error")
    odd_one, others = jobs.report["findings"][0]["evidence"][:2]
    assert (odd_one["rank"], "never_arrives" in odd_one["text"]) == (2, True)
    assert others["text"].startswith("ranks 0-1") and "barrier" in others["text"]
    assert "ranks 0-1 (pid" in result.stderr
    assert not any(map(alive, result.stdout.split()))


@pytest.mark.parametrize("work", ["pass", "time.sleep(0.3); print(flush=True)", "time.sleep(0.3); os.write(2, b'.')"])
def test_job_that_computes_or_prints_is_no_hang(jobs, work):
    job = f"end = time.monotonic() + 6\nwhile time.monotonic() < end: {work}"
    assert jobs.run(job, "--hang-timeout", "3s").returncode == 0


def test_long_quiet_save_is_no_hang(jobs):
    job = """
        import torch

        class Slow:
            def __reduce__(self):
                time.sleep(8)
                return dict, ()

        torch.save(Slow(), "model.pt")
    """
    assert jobs.run(job, "--hang-timeout", "4s").returncode == 0


def test_hung_job_is_a_failure_even_if_it_then_exits_0_and_is_restarted(jobs):
    job = "signal.signal(signal.SIGTERM, lambda *_: sys.exit()); time.sleep(600)"
    result = jobs.run(job, "--hang-timeout", "2s", "--restarts", 5)
    assert result.returncode == 143
    assert [attempt["findings"][0]["cause"] for attempt in jobs.report["attempts"]] == ["hang", "hang"]


def test_many_ranks_at_one_place_are_shown_once():
    def stack(rank, function):
        lines = ["Thread 0x1 (most recent call first):", f'  File "t.py", line {rank} in other', ""]
        lines += ["Current thread 0x2 (most recent call first):", f'  File "a.py", line 1 in {function}']
        return Stack(100 + rank, rank, "python", [*lines, '  File "a.py", line 9 in <module>'])

    text = as_text([stack(rank, "read\x1b" if rank == 5 else "barrier") for rank in range(512)])
    assert text.splitlines() == [
        "rank 5 (pid 105), most recent call last:",
        '  File "a.py", line 9 in <module>',
        '  File "a.py", line 1 in read\\x1b',
        "ranks 0-4, 6-511 (pid 100, 101, 102, 103, ...), most recent call last:",
        '  File "a.py", line 9 in <module>',
        '  File "a.py", line 1 in barrier',
    ]


HEARTBEAT = """
import threading

def beat():
    while True:
        print("alive", file=sys.stderr, flush=True)
        time.sleep(0.2)
"""


def test_a_heartbeat_does_not_hide_a_deadlock(jobs):
    job = HEARTBEAT + "threading.Thread(target=beat, daemon=True).start()\nthreading.Event().wait()"
    assert jobs.run(job, "--hang-timeout", "1s").returncode == 143


def test_a_loop_that_polls_a_file_is_a_hang_beside_a_heartbeat_process(jobs):
    job = """
        import torch
        subprocess.Popen("while kill -0 $PPID; do date; sleep 0.3; done", shell=True)
        while "done" not in open(__file__).read()[:9]:
            print("waiting", flush=True)
            time.sleep(0.1)
    """
    assert jobs.run(job, "--hang-timeout", "4s").returncode == 143
    assert re.fullmatch(r".* was ended\. It is at job\.py:[567]\.", jobs.report["findings"][0]["summary"])


def test_slow_or_busy_work_that_the_main_thread_waits_for_is_no_hang(jobs):
    job = """
        import threading, torch

        def compute(end):
            while time.monotonic() < end:
                pass

        compute(time.monotonic() + 5)
        thread = threading.Thread(target=compute, args=(time.monotonic() + 5,))
        thread.start()
        thread.join()
        for _ in range(16):
            torch.ones(1).sum()
            time.sleep(0.3)
        subprocess.run("for n in $(seq 16); do echo >> slow.txt; sleep 0.3; done", shell=True)
    """
    assert jobs.run(job, "--hang-timeout", "3s").returncode == 0
