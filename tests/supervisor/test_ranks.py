"""Real jobs of three gloo ranks, in which one rank holds up the others."""

import json
import re
import shlex
import sys
import textwrap

import pytest

from tests.supervisor.ranks import LOOPBACK, place_of, training
from tests.support.processes import TORCHWARD, run, torchward

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _on_the_loopback(monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)


def summary(jobs):
    return re.sub(r"#\d+", "#N", jobs.report["findings"][0]["summary"])


def test_a_rank_that_polls_is_named_although_the_others_spin_beside_a_heartbeat(jobs):
    body = """
        if step == 9:
            threading.Thread(target=lambda: [print(time.sleep(0.2), flush=True) for _ in iter(int, 1)]).start()
            while rank == 1 and not os.path.exists("never"): time.sleep(0.1)
            work = dist.all_reduce(torch.ones(1), async_op=True)
            while not work.is_completed():
                pass
    """
    jobs.run(training(body), "--hang-timeout", "4s", "--grace", "1s")
    assert jobs.answer == ("hang", "certain", "error")
    assert summary(jobs) == f"Rank 1 never entered all_reduce #N; it is at {place_of(jobs, 'never')}."


def test_ranks_in_different_collectives_are_a_mismatch(jobs):
    body = "if step == 9: dist.barrier() if rank == 1 else dist.all_reduce(torch.ones(1))"
    jobs.run(training(body), "--hang-timeout", "4s")
    at = place_of(jobs, "barrier")
    assert jobs.answer == ("collective-mismatch", "certain", "error")
    assert summary(jobs) == f"Rank 1 called barrier #N at {at}, but ranks 0, 2 called all_reduce #N at {at}."


def test_a_rank_that_finishes_early_is_a_mismatch_and_is_not_restarted(jobs):
    result = jobs.run(training("if (rank, step) == (1, 9): return", ddp=True), "--restarts", 2)
    assert "a restart does not cure collective-mismatch" in result.stderr
    assert summary(jobs).startswith("Rank 1 finished after step 9, while rank")


def test_a_rank_that_never_joins_its_own_node_is_a_hang(jobs):
    job = training().replace("def train(rank):", "def train(rank):\n    time.sleep(600 * (rank == 1))")
    result = jobs.run(job, "--hang-timeout", "4s", "--grace", "1s")
    assert jobs.answer == ("hang", "certain", "error") and "other nodes" not in result.stderr


def test_a_killed_rank_is_named(jobs):
    jobs.run(training("if (rank, step) == (2, 9): os.kill(os.getpid(), signal.SIGKILL)"))
    assert re.match(r"Rank 2 \(pid \d+ on \S+\) was killed by SIGKILL", summary(jobs))


def test_a_bug_on_one_rank_stays_a_bug(jobs):
    jobs.run(training("if (rank, step) == (1, 9): 1 / 0"))
    assert (jobs.report["findings"], "ZeroDivisionError" in jobs.report["exception"]["text"]) == ([], True)


IN_SECONDS_FOR_MINUTES = """
import torchward.cli, torchward.supervisor.watch.progress.stalls as stalls
stalls.SHORTEST_STALL_SECONDS /= 60
stalls._IDLE_SECONDS_OF_A_STALL /= 60
stalls._LONGEST_INTERVAL_SECONDS, stalls.TIMES_THE_LONGEST_PAUSE = 1, 0
torchward.cli.main()
"""


def test_with_no_option_a_stall_is_told_once_and_a_long_validation_is_not(jobs):
    body = """
        if (rank, step) == (1, 9):
            while not os.path.exists("notified"): time.sleep(0.1)
        end = time.monotonic() + 7 * ((rank, step) == (0, 15))
        while time.monotonic() < end: torch.ones(99).sum()
        end = time.monotonic() + 7 * ((rank, step) == (0, 17))
        while time.monotonic() < end: torch.ones(99).sum(); time.sleep(0.3)
    """
    job = "import torch, torchward.guard.progress.rank as rank; rank._QUIET_SECONDS /= 60" + training(body, steps=20)
    arguments = jobs.command(job, "--notify", "cat >> notified")[len(TORCHWARD) :]
    result = run(sys.executable, "-c", IN_SECONDS_FOR_MINUTES, *arguments, cwd=jobs.folder)
    assert (result.returncode, jobs.answer) == (0, ("hang", "certain", "warning"))
    assert summary(jobs) == f"Rank 1 never entered all_reduce #N; it is at {place_of(jobs, 'exists')}."
    assert "ranks 0, 2 (pid" in result.stderr and "the job has moved on again" in result.stderr
    assert json.loads((jobs.folder / "notified").read_text())["findings"][0]["cause"] == "hang"


@pytest.mark.parametrize(("where", "what"), [("body", "compute"), ("loading", "loading data")])
def test_a_straggler_is_named_with_what_its_time_goes_to(jobs, where, what):
    """The job ends once the warning has come, since a loaded machine spoils many samples."""
    until_warned = """
        if step % 10 == 9:
            dist.all_reduce(warned := torch.tensor(int(os.path.exists("notified"))))
            if warned: break
    """
    parts = {"body": textwrap.dedent(until_warned), "loading": ""}
    parts[where] += "time.sleep(0.12 * (rank == 2))"
    job = training(parts["body"], loading=parts["loading"], steps=1000, ddp=where == "loading")
    assert jobs.run(job, "--notify", "cat > notified").returncode == 0
    assert jobs.answer == ("straggler", "likely", "warning")
    pattern = rf"Rank 2 on \S+ keeps the others waiting for \d+%.* goes to {what}, mostly at {place_of(jobs, '0.12')}."
    assert re.fullmatch(pattern, summary(jobs))


def test_a_healthy_job_in_which_one_rank_saves_now_and_then_gets_no_finding(jobs):
    body = "torch.ones(200, 200) @ torch.ones(200, 200); time.sleep(0.5 * (rank == 0 and step % 100 == 50))"
    result = jobs.run(training(body, steps=300, ddp=True), "--hang-timeout", "20s")
    assert (result.returncode, jobs.report["findings"]) == (0, [])


def test_a_loss_that_stays_nan_is_told_with_its_step(jobs):
    assert jobs.run(training("if step >= 11: batch *= torch.nan")).returncode == 0
    assert jobs.answer == ("non-finite-loss", "certain", "warning")
    assert summary(jobs) == "The loss has been NaN or infinite since step 12."


def test_explain_names_the_rank_in_a_folder_of_dumps(jobs):
    body = """
        if step == 9:
            work = rank != 1 and dist.all_reduce(torch.ones(1), async_op=True)
            with open(f"dumps/trace_{rank}", "wb") as file:
                file.write(torch._C._distributed_c10d._dump_fr_trace())
            open(f"{rank}.done", "w").close()
            while not all(os.path.exists(f"{each}.done") for each in range(3)): time.sleep(0.05)
            os._exit(0)
    """
    (jobs.folder / "dumps").mkdir()
    run(*jobs.script(training(body)), cwd=jobs.folder)
    finding = json.loads(torchward("explain", "--json", jobs.folder / "dumps").stdout)["findings"][0]
    assert (finding["cause"], finding["confidence"]) == ("hang", "certain")
    assert finding["summary"].startswith("Rank 1 never entered all_reduce #")


TWO_NODES = """
mount -t tmpfs tmpfs /run && ip netns add b && ip link add a0 type veth peer name b0 netns b || exit 77
ip address add 10.0.0.1/24 dev a0 && ip link set a0 up && ip link set lo up
ip -n b address add 10.0.0.2/24 dev b0 && ip -n b link set b0 up && ip -n b link set lo up
touch a.log
GLOO_SOCKET_IFNAME=b0 LOCAL_RANKS="2 1" ip netns exec b unshare -u sh -c 'hostname node-b; "$@"' sh {b} "$@" 2>b.log &
hostname node-a
GLOO_SOCKET_IFNAME=a0 LOCAL_RANKS="0 2" {a} "$@" 2> a.log
wait
"""
LATE_START = """
while os.environ["LOCAL_RANKS"] == "2 1" and "torchward" not in open("a.log").read():
    print("preparing", flush=True)
    time.sleep(0.2)
"""


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("time.sleep(600)", r"hang \(certain\)  Rank 2 on node-b never entered all_reduce #\d+; it is at job.py:"),
        ("return", r"collective-mismatch \(certain\)  Rank 2 on node-b finished after step 9, while rank"),
    ],
    ids=["hang", "mismatch"],
)
def test_the_runs_of_two_nodes_name_the_node_and_the_rank(jobs, fault, verdict):
    """Each node is a network namespace. Waiting for rank 2 to start or to compute is no hang of the other node."""
    body = f"""
        end = time.monotonic() + {9 * (fault != "return")} * ((rank, step) == (2, 3))
        while time.monotonic() < end: pass
        if (rank, step) == (2, 9): {fault}
    """
    if run("unshare", "-Urnmu", "ip", "link").returncode:
        pytest.skip("needs user and network namespaces, and iproute2")
    a, b = (shlex.join(jobs.command([], "--hang-timeout", limit)) for limit in ("8s", "6s"))  # b ends the job first.
    job = jobs.script(LATE_START * (fault != "return") + training(body))
    result = run("unshare", "-Urnmu", "sh", "-c", TWO_NODES.format(a=a, b=b), "sh", *job, cwd=jobs.folder)
    if result.returncode == 77:
        pytest.skip("needs veth devices")
    assert re.search(verdict, (jobs.folder / "a.log").read_text())
    assert fault == "return" or "waits for ranks on other nodes" in (jobs.folder / "a.log").read_text()
    assert fault == "return" or re.search(verdict, (jobs.folder / "b.log").read_text())
    assert not list((jobs.folder / "record").glob("live-*"))
