import json
import os
import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.processes import run
from torchward.record import channel, events
from torchward.supervisor.listener import Listener

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses abstract sockets")

IMPORTS = "import os\nfrom torchward.record.channel import *\nfrom torchward.record.events import *"


def heard(code, **environment):
    listener = Listener()
    environment[channel.ADDRESS_VARIABLE] = listener.listen()
    result = run(
        sys.executable,
        "-Wall",
        "-c",
        f"{IMPORTS}\n{code}",
        env=environment,
    )
    assert (result.returncode, result.stderr) == (0, "")
    return list(listener.poll(0))


def test_each_process_is_heard_under_its_own_pid_and_rank():
    messages = heard("send(Notice('a'))\nif os.fork(): os.wait()\nelse: send(Notice('b'))", RANK=3)
    notices = {event.text: peer for peer, event in messages if isinstance(event, events.Notice)}
    assert notices["a"].pid != notices["b"].pid
    assert notices["a"].rank == notices["b"].rank == 3


def test_file_that_takes_over_the_descriptor_is_not_written_to(tmp_path):
    path = tmp_path / "results"
    code = f"fd = descriptor(); os.dup2(os.open({str(path)!r}, os.O_RDWR | os.O_CREAT), fd); send(Notice('a'))"
    assert events.Notice("a") in [event for _, event in heard(code)]
    assert path.read_bytes() == b""


def test_job_goes_on_when_nobody_reads():
    assert heard("while send(Notice('x' * 10_000)): pass")[0][1].name == "hello"


def test_sending_without_a_run_does_nothing():
    code = "from torchward.record import channel, events; print(channel.send(events.Notice('a')))"
    for address in ("", "token nobody", "nonsense"):
        assert run(sys.executable, "-c", code, env={channel.ADDRESS_VARIABLE: address}).stdout == "False\n"


def test_only_the_holder_of_the_token_is_heard():
    listener = Listener()
    token, address = listener.listen().split()

    @given(st.binary(), st.booleans())
    def check(data, greets):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(f"\0{address}")
            hello = {"event": "hello", "token": token if greets else "guess", "pid": os.getpid(), "rank": None}
            link.sendall(json.dumps(hello).encode() + b"\n" + data)
        lines = [line for line in data.split(b"\n")[:-1] if not line.startswith(b"{")]  # Else it is a broken event.
        assert len(list(listener.poll(0))) == (2 + len(lines) if greets else 0)

    check()


def test_an_event_in_the_middle_of_a_stack_line_spoils_neither():
    messages = heard("os.write(descriptor(), b'  File '); send(Notice('a')); os.write(descriptor(), b'job.py\\n')")
    assert [event for _, event in messages][1:3] == [events.Notice("a"), events.StackLine("  File job.py")]
