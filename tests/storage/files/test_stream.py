import errno
import fcntl
import os
import random
import signal
import sys
import threading
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.storage.faults import each_failure, held_open, intercepted, power_losses
from torchward.storage.files import stream as stream_module
from torchward.storage.files.commit import commit
from torchward.storage.files.stream import allocate, stream

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs O_DIRECT")

BUFFER = 8192
OLD, NEW = b"old", random.Random(0).randbytes(9 * BUFFER + 77)


@pytest.fixture(autouse=True, scope="module")
def _small_buffers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stream_module, "_BUFFER", BUFFER)
        yield


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "model.pt").write_bytes(OLD)
    return path


def save(path, pieces=(NEW,), sized=True, **options):
    size = sum(map(len, pieces)) if sized else None
    with commit(str(path), size=size, **options) as draft, stream(draft) as write:
        for piece in pieces:
            write(piece)


def aligned(data):
    memory = allocate(len(data) + 1)[: len(data)]
    memory[:] = data
    return memory


def is_direct(fd):
    return bool(fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT)


def writes_of(action, refuse=lambda name, arguments: False):
    """For each write that `action` makes, whether it was direct. Calls that `refuse` picks fail with EINVAL."""
    writes = []

    def around(name, call, arguments):
        if refuse(name, arguments):
            raise OSError(errno.EINVAL, "refused")
        if name in ("write", "pwrite"):
            writes.append(is_direct(arguments[0]))
        return call(*arguments)

    with intercepted(around):
        action()
    return writes


sizes = st.integers(0, 3 * BUFFER) | st.sampled_from([4096, BUFFER, 2 * BUFFER, 6 * BUFFER])


@settings(max_examples=150)
@given(st.lists(st.tuples(sizes, st.sampled_from([bytes, aligned])), max_size=6), st.booleans(), st.booleans())
def test_file_holds_the_pieces_in_order(tmp_path_factory, shapes, sized, durable):
    pieces = [kind(random.Random(index).randbytes(size)) for index, (size, kind) in enumerate(shapes)]
    save(path := tmp_path_factory.getbasetemp() / "pieces", pieces, sized, durable=durable)
    assert path.read_bytes() == b"".join(pieces)


def test_memory_may_be_changed_once_it_is_written(path):
    with commit(str(path), size=len(NEW)) as draft, stream(draft) as write:
        write(memory := aligned(NEW))
        memory[:] = bytes(len(NEW))
    assert path.read_bytes() == NEW


def test_only_a_file_that_will_be_synced_goes_past_the_page_cache(path):
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("the temporary folder refuses O_DIRECT")
    assert writes_of(lambda: save(path)) == [True] * 9 + [False]
    assert not any(writes_of(lambda: save(path, durable=False)))


def test_small_file_takes_no_thread_and_no_buffer(path, monkeypatch):
    monkeypatch.delattr(stream_module, "ThreadPool")
    monkeypatch.delattr(stream_module, "allocate")
    save(path, [NEW[:BUFFER]])
    assert path.read_bytes() == NEW[:BUFFER]


@pytest.mark.parametrize(
    "refuse",
    [lambda name, _: name == "fallocate", lambda name, arguments: name == "pwrite" and is_direct(arguments[0])],
    ids=["fallocate", "direct-write"],
)
def test_file_system_that_refuses_a_feature_gets_plain_writes(path, refuse):
    assert not any(writes_of(lambda: save(path), refuse))
    assert path.read_bytes() == NEW


def test_short_writes_lose_nothing(path):
    def shortened(name, call, arguments):
        if name in ("write", "pwrite"):
            arguments = (arguments[0], arguments[1][:4096], *arguments[2:])
        return call(*arguments)

    with intercepted(shortened):
        save(path)
    assert path.read_bytes() == NEW


def test_pipe_gets_the_bytes_in_order(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (writer := threading.Thread(target=save, args=(pipe,))).start()
    assert pipe.read_bytes() == NEW
    writer.join()


@pytest.mark.parametrize("pieces", [[NEW], [aligned(NEW)]], ids=["copied", "in-place"])
@pytest.mark.parametrize("error", [OSError(errno.EIO, "io"), OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_path_is_whole_whichever_call_fails(path, pieces, error):
    for call, raised in each_failure(lambda: path.write_bytes(OLD), lambda: save(path, pieces), error):
        assert path.read_bytes() in ([OLD] if "write" in call else [OLD, NEW] if raised else [NEW])
        assert raised or call == "open"
        assert os.listdir(path.parent) == [path.name]
        assert held_open(path.parent) == []


def test_path_is_whole_after_a_power_loss_at_any_point(path):
    outcomes = power_losses(path.parent, lambda: save(path))
    assert {tree[path.name] for _, tree in outcomes} == {OLD, NEW}
    assert [tree for finished, tree in outcomes if finished] == [{path.name: NEW}]


def test_descriptor_outlives_the_writes_however_often_ctrl_c_is_pressed(path, monkeypatch):
    still_open = []

    def slow(fd, data, offset=None):
        for _ in range(3):
            time.sleep(0.1)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.1)
        still_open.append(os.path.exists(f"/proc/self/fd/{fd}"))
        return len(data)

    monkeypatch.setattr(stream_module, "_DIRECT_WRITERS", 1)
    monkeypatch.setattr(stream_module.syscalls, "pwrite", slow)
    monkeypatch.setattr(stream_module.syscalls, "write", slow)
    with pytest.raises(KeyboardInterrupt):
        save(path)
    assert (still_open, path.read_bytes()) == ([True], OLD)


def test_forked_child_shares_no_buffer():
    memory = aligned(b"parent")
    if (child := os.fork()) == 0:
        os._exit(any(memory))
    assert (os.waitpid(child, 0)[1], memory) == (0, b"parent")
