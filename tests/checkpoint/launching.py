"""Ranks as real processes, forked from a server that has imported torch once."""

import gc
import multiprocessing
import os
import signal
import tempfile
import traceback
from contextlib import suppress

_PATIENCE_SECONDS = 240
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "fsspec",
        "pytest",
        "tests.checkpoint.training",
        "torch._dynamo",
        "torch.distributed.fsdp",
        *(
            f"torchward.checkpoint.{name}"
            for name in ("checkpoints", "distributed.shard_loading", "distributed.shard_saving")
        ),
    ]
)


class Job:
    """`function` on each of `ranks` processes, each the leader of a process group, as under torchrun."""

    def __init__(self, ranks, function, *arguments, **options):
        self._meeting = tempfile.TemporaryDirectory()
        self._connected = _context.Barrier(ranks)
        self.processes, self._pipes = [], []
        for rank in range(ranks):
            ours, theirs = _context.Pipe(duplex=False)
            place = (rank, ranks, f"{self._meeting.name}/store", self._connected, dict(os.environ))
            process = _context.Process(target=_run, args=(*place, theirs, function, arguments, options))
            process.start()
            theirs.close()
            self.processes.append(process)
            self._pipes.append(ours)

    def kill(self):
        for process in self.processes:
            if process.is_alive():
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()

    def first_outcome(self):
        """What rank 0 returned or raised. The other ranks are then killed."""
        del self._pipes[1:]
        assert self._pipes[0].poll(_PATIENCE_SECONDS), "rank 0 hangs"
        self.kill()
        return self.outcomes()[0]

    def outcomes(self):
        """Of each rank, what it returned or raised; None if it died."""
        try:
            outcomes = []
            for pipe in self._pipes:
                assert pipe.poll(_PATIENCE_SECONDS), "a rank hangs"
                try:
                    outcomes.append(pipe.recv())
                except EOFError:
                    outcomes.append(None)
            for process in self.processes:
                process.join(_PATIENCE_SECONDS)
            return outcomes
        finally:
            self.kill()
            self._meeting.cleanup()


def outcomes(ranks, function, *arguments, **options):
    return Job(ranks, function, *arguments, **options).outcomes()


def results(ranks, function, *arguments, **options):
    found = outcomes(ranks, function, *arguments, **options)
    for outcome in found:
        if isinstance(outcome, BaseException):
            raise outcome
    return found


def _run(rank, ranks, store, connected, environment, pipe, function, arguments, options):
    import fsspec.config
    import torch

    gc.freeze()  # Else a collection copies the whole of the server's heap.
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may be running under nohup.
    os.register_at_fork(after_in_child=pipe.close)
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    fsspec.config.conf.clear()
    fsspec.config.set_conf_env(fsspec.config.conf)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if ranks > 1:
        torch.distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
        connected.wait(_PATIENCE_SECONDS)  # gloo fails a rank that is still connecting if its peer exits.
    try:
        outcome = function(*arguments, **options)
    except BaseException as error:
        traceback.print_exc()
        outcome = error
    pipe.send(outcome)
    for worker in multiprocessing.active_children():
        worker.kill()
    os._exit(0)
