"""Killing a job with SIGKILL at random moments, and seeing where it ends."""

import os
import random
import signal
import threading
import time

import torch.distributed as dist

from tests.checkpoint import training
from tests.checkpoint.launching import Job, results

TOTAL = 24


def _train(folder, job, **options):
    return training.train(folder, TOTAL, every=2, keep=2, job=job, **options)


def _timed(folder, job):
    moments = []
    _, weights = _train(folder, job, during=lambda step: moments.append(time.monotonic()))
    return weights, (time.monotonic() - moments[1]) / (TOTAL - 1)


def _train_until_killed(folder, job, victim, step, delay):
    def arm(now):
        if now == step:
            threading.Timer(delay, os.killpg, (0, signal.SIGKILL)).start()
        if now == TOTAL:
            threading.Event().wait()  # The kill comes before the end, however slow this machine is.

    _train(folder, job, during=arm if victim == (dist.get_rank() if dist.is_initialized() else 0) else None)


def kill_and_resume(root, ranks, moments, job):
    """For each of `moments` runs, killed once and resumed: (the step that it resumed at, whether it ended the same)."""
    (expected, step_seconds), *_ = results(ranks, _timed, f"{root}/unstopped", job)
    chance = random.Random(ranks)
    for moment in range(moments):
        folder = f"{root}/{moment}"
        when = chance.randrange(1, TOTAL), chance.uniform(0, 2 * step_seconds)
        assert None in Job(ranks, _train_until_killed, folder, job, chance.randrange(ranks), *when).outcomes()
        ended = results(ranks, _train, folder, job)
        yield ended[0][0][0], all(weights == expected for _, weights in ended)
