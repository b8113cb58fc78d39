import pytest

from torchward.diagnosis.events import Frame
from torchward.supervisor.watch.progress import waits
from torchward.supervisor.watch.progress.activity import MainThread


def frames_at_last_line(tmp_path, source):
    (path := tmp_path / "job.py").write_text(source)
    return (Frame(str(path), len(source.splitlines()), "<module>"),)


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("while not os.path.exists(flag): pass", "spins"),
        ("while not work.is_completed():\n time.sleep(0)", "spins"),
        ("for _ in range(99):\n if Path(flag).read_text(): break\n log.info('waiting')\n time.sleep(1)", "polls"),
        ("while time.time() < end: pass", None),
        ("while True:\n print('alive')\n time.sleep(1)", None),
        ("while not os.path.exists('stop'):\n evaluate(model)", "may work"),
        ("while not os.path.exists('stop'):\n out.write(row())\n time.sleep(1)", "may work"),
        ("for name in names:\n if not os.path.exists(name): break\n parse(name)\n time.sleep(1)", "may work"),
        ("for batch in loader:\n model(batch)\n time.sleep(1)", "works"),
        ("while not solver.done():\n x = x @ weights", None),
        ("for batch in loader:\n if os.path.exists('stop'): break\n count += 1", None),
        ("while not stop.is_set():\n print(client.ask())\n time.sleep(1)", "may work"),
        ("while time.time() < end:\n model(batch)\n time.sleep(1)", "may work"),
        ("while not server.answers():\n log.info('waiting')\n time.sleep(1)", None),
        ("for _ in itertools.count():\n beat()\n time.sleep(1)", "may work"),
        ("while not os.path.exists(flag):\n tries += 1", "spins"),
        ("while not os.path.exists(flag):\n waited = time.time() - start\n time.sleep(1)", "polls"),
        ("while not ready():\n def inner():\n  compute()", None),
        ("this is not Python (", None),
    ],
)
def test_only_a_loop_that_waits_for_a_change_is_taken_for_waiting(tmp_path, source, kind):
    assert waits.loop_around(frames_at_last_line(tmp_path, source)) == kind


@pytest.mark.parametrize(
    ("line", "is_blocked", "uses_cuda", "spins"),
    [
        ("total += loss.item()", True, True, True),
        ("total += loss.item()", False, True, False),  # A validation that spends nearly all its time on that line.
        ("total = (a @ b).sum().item()", True, False, False),
        ("numpy.linalg.svd(matrix)", True, True, False),
    ],
)
def test_a_busy_thread_waits_only_if_it_stays_in_one_call_that_waits_for_a_gpu(
    tmp_path, line, is_blocked, uses_cuda, spins
):
    assert MainThread(frames_at_last_line(tmp_path, line), is_blocked, uses_cuda, (), False).spins is spins
