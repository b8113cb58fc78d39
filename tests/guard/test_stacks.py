import ctypes
import faulthandler
import signal

import torch  # noqa: F401

from tests.guard.jobs import Listener, dies_in_child, forked, protect


def crash_in_the_model():
    ctypes.string_at(0)


@forked
def test_a_process_that_dies_of_a_signal_leaves_its_stack_and_keeps_its_signal(capfd):
    faulthandler.disable()
    protect()
    assert dies_in_child(crash_in_the_model) == signal.SIGSEGV
    assert "in crash_in_the_model" in capfd.readouterr().err


@forked
def test_each_process_gives_its_stack_to_run_when_asked(capfd):
    def stuck_in_a_worker():
        signal.raise_signal(number)

    run = Listener()
    protect()
    number = run.events("stacks")[0]["signal"]
    assert dies_in_child(stuck_in_a_worker) == 0
    assert any("in stuck_in_a_worker" in line for line in run.lines())
    assert (len(run.events("stacks")), capfd.readouterr().err) == (2, "")


@forked
def test_no_handler_of_the_jobs_is_replaced():
    faulthandler.disable()
    handled = [signal.SIGSEGV, signal.SIGRTMAX - 3]
    caught = []
    for number in handled:
        signal.signal(number, lambda number, frame: caught.append(number))
    run = Listener()
    protect()
    for number in handled:
        signal.raise_signal(number)
    assert (caught, faulthandler.is_enabled()) == (handled, False)
    assert run.events("stacks")[0]["signal"] not in handled
