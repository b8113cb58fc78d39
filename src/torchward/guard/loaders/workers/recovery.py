"""Deciding what to do about dead workers: replace them, use fewer, load in the main process, or fail."""

import queue
import reprlib
import signal
import sys
from collections.abc import Sized
from contextlib import suppress
from functools import partial
from typing import Any

from torchward import causes
from torchward.findings import Confidence, notes, printable
from torchward.findings.units import count
from torchward.guard.loaders import feeder
from torchward.guard.loaders.workers import internals
from torchward.guard.loaders.workers.pool import Pool, WorkerQueue
from torchward.guard.messages import add_note
from torchward.guard.safety import contained
from torchward.host.platforms import current_platforms
from torchward.record import messages

_MOST_FRUITLESS_RESTARTS = 6  # In a row, with no progress. Halving 32 workers takes five.
_MOST_KILLS_OF_THE_LAST_WORKER = 10
_CONTROLS = 3
_TRIAL_SECONDS = 600
_SAME_SAMPLES = "The loop gets the same samples in the same order, but random augmentations may differ."
_KILL, _BUS = (-getattr(signal, name, 0) or None for name in ("SIGKILL", "SIGBUS"))


def recover(pool: Pool, iterator: Any, error: Exception) -> Exception | None:
    """Get the iterator going again after `error`. Return None if that worked, and otherwise the error to raise."""
    preemption = sys.modules.get("torchward.checkpoint.preemption")
    dead = pool.dead_workers()
    if dead[0].process.exitcode != _KILL and preemption and preemption.may_have_caused(error):
        return error  # The whole job was told to stop, and what is saving it deals with the workers.
    failure = RuntimeError(_as_torch_says(dead[0].process))
    with contained("dead DataLoader workers"):
        if (reason := _recover(pool, iterator, dead)) is None:
            return None
        add_note(failure, reason)
    pool.stop(iterator)
    return failure


def _recover(pool: Pool, iterator: Any, dead: list[WorkerQueue]) -> str | None:
    """Restart the workers, or return why that would not help."""
    history, exit_code = pool.history, dead[0].process.exitcode
    death = f"A DataLoader worker {_how_it_died(exit_code)}"
    numbers = {queue.number for queue in dead}
    suspects = {
        number: request.indices
        for number, request in pool.owed(iterator).items()
        if request.is_sent and not request.is_answered and pool.worker_for(request) in numbers
    }
    repeated = [indices for number, indices in suspects.items() if number in pool.suspects]
    pool.suspects, pool.fruitless_restarts = set(suspects), pool.fruitless_restarts + 1
    pool.announce = lambda: None
    pool.stop(iterator)
    if pool.replay:
        return _recover_stream(pool, iterator, death, gave_up=bool(repeated))
    fatal = _first_fatal(pool, iterator, repeated)
    if fatal and exit_code not in (_KILL, _BUS) and _is_fork_to_blame(pool, iterator):
        history.workers = 0
        summary = f"{death}, and so does every forked worker, whatever it loads. The main process loads the data now."
        _warn("fork-unsafe", "likely", summary, f"That is slower. {_SAME_SAMPLES}")
    elif fatal and (culprit := _name_the_sample(pool, iterator, fatal[0])):
        return culprit
    elif pool.fruitless_restarts > _MOST_FRUITLESS_RESTARTS or history.kills >= _MOST_KILLS_OF_THE_LAST_WORKER:
        return "the workers were replaced several times, and keep dying"
    elif exit_code == _KILL:
        workers, history.kills = history.workers or len(pool.queues), history.kills + 1
        if history.kills > 1 and workers > 1:
            history.workers, history.kills = workers // 2, 1
            summary = f"DataLoader workers keep being killed. The loader goes on with {count(workers // 2, 'worker')}"
            _warn("oom-killed", "possible", f"{summary} of {len(pool.queues)}.", _SAME_SAMPLES, topic=summary)
        else:
            summary = f"{death}, perhaps for memory, and was replaced."
            pool.announce = partial(_warn, "oom-killed", "possible", summary, _SAME_SAMPLES)
    else:
        pool.announce = partial(_warn, "worker-crash", "certain", f"{death}, and was replaced.", _SAME_SAMPLES)
    _restart(pool, iterator)
    return None


def _recover_stream(pool: Pool, iterator: Any, death: str, *, gave_up: bool) -> str | None:
    assert pool.replay is not None
    if gave_up:
        return "the worker was replaced, and died again at the same place in the iterable dataset"
    requests = list(pool.owed(iterator).values())
    _restart(pool, iterator)

    def ask(worker: int) -> None:
        pool.queues[worker].wrapped.put((worker, requests[0].indices))

    active = [number for number, is_active in enumerate(internals.worker_flags(iterator)) if is_active]
    with suppress(RuntimeError):
        if not requests or pool.replay.repeats(active, ask, lambda: internals.receive_unwatched(iterator)):
            detail = "The iterable dataset was read again up to that point, and gave the same batches."
            pool.announce = partial(_warn, "worker-crash", "certain", f"{death}, and was replaced.", detail)
            return None
    return "the worker was not replaced, because the iterable dataset could not be shown to give the same batches again"


def _restart(pool: Pool, iterator: Any) -> None:
    pool.restart(iterator)
    feeder.guard_queues(iterator)


def _first_fatal(pool: Pool, iterator: Any, requests: list[Any]) -> list[Any]:
    """Load these one at a time in a worker of their own. Return the one that it dies on, in a list, if there is one."""
    if not requests:
        return []
    indices, results, stop = pool.context.Queue(), pool.context.Queue(), pool.context.Event()
    indices.cancel_join_thread()
    worker = pool.start_worker(iterator, 0, internals.base_seed(iterator), (indices, results, stop))
    internals.keep_reads_from_hanging(results, lambda: worker.exitcode is not None)
    try:
        for request in requests:
            indices.put((0, request))
            for _ in range(_TRIAL_SECONDS * 10):
                with suppress(queue.Empty):
                    results.get(timeout=0.1)
                    break
                if worker.exitcode is not None:
                    return [request]
        return []
    finally:
        worker.kill()
        worker.join(5)
        indices.close()
        results.close()


def _is_fork_to_blame(pool: Pool, iterator: Any) -> bool:
    """A bad sample kills only the worker that loads it. An unsafe fork kills each, so try samples from far apart."""
    if pool.context.get_start_method() != "fork":
        return False
    known = [request.indices for request in (pool.last_loaded, *reversed(pool.owed(iterator).values())) if request]
    samples = [indices[-1] if internals.has_batches(iterator) else indices for indices in known]
    dataset = internals.dataset_of(iterator)
    if isinstance(dataset, Sized) and all(type(sample) is int for sample in samples):
        samples[1:1] = len(dataset) - 1, len(dataset) // 2, 0
    controls = list({repr(sample): sample for sample in samples}.values())[: _CONTROLS + 1]
    requests = [[sample] if internals.has_batches(iterator) else sample for sample in controls]
    return len(requests) > 1 and all(_first_fatal(pool, iterator, [request]) for request in requests)


def _name_the_sample(pool: Pool, iterator: Any, batch: Any) -> str | None:
    """Return which sample kills a worker, or which batch. None if it does not happen again, and so was chance."""
    has_batches = internals.has_batches(iterator)
    fatal = _first_fatal(pool, iterator, [[index] for index in batch]) if has_batches else [[batch]]
    if fatal:
        return notes.failed_sample([f"dataset[{printable(reprlib.repr(fatal[0][0]))}]"])
    return notes.failed_batch(printable(repr(list(batch))[:250])) if _first_fatal(pool, iterator, [batch]) else None


def _warn(cause: str, confidence: Confidence, summary: str, detail: str, topic: str | None = None) -> None:
    situation = causes.Situation(current_platforms())
    finding = causes.finding(
        cause, summary, confidence=confidence, severity="warning", situation=situation, details=[detail]
    )
    messages.warn(finding, topic or f"replaced workers: {cause}")


def _how_it_died(exit_code: int) -> str:
    with suppress(ValueError):
        return f"died of {signal.Signals(-exit_code).name}"
    return f"exited with code {exit_code}"


def _as_torch_says(process: Any) -> str:
    """Return the message of torch's own error for a dead worker, which scripts and `explain` know."""
    worker = f"DataLoader worker (pid {process.pid})"
    if process.exitcode >= 0:
        return f"{worker} exited unexpectedly with exit code {process.exitcode}."
    memory = " It may be out of shared memory." if process.exitcode == _BUS else ""
    return f"{worker} is killed by signal: {signal.strsignal(-process.exitcode)}.{memory}"
