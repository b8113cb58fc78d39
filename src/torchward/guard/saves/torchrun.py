"""Keeping torchrun from killing its ranks 30 seconds after a signal, when a scheduler may have allowed minutes.

Only recent releases have `--shutdown-timeout`. `run` is told, and kills the ranks itself if no save is at stake.
"""

import functools
import os
import sys
from typing import Any

from torchward.guard.safety import require_parameters
from torchward.record import channel, events

_USUAL_SECONDS, _LONGEST_SECONDS = 30, 1800


def install(api: Any) -> None:
    """`api` is `torch.distributed.elastic.multiprocessing.api`."""
    original = api.PContext.close
    require_parameters(original, "self", "death_sig", "timeout")

    @functools.wraps(original)
    def close(self: Any, death_sig: Any = None, timeout: int = _USUAL_SECONDS) -> Any:
        is_signalled = isinstance(sys.exc_info()[1], api.SignalException)
        is_usual = timeout == _USUAL_SECONDS and "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" not in os.environ
        if is_signalled and is_usual and channel.send(events.LauncherWaiting(list(self.pids().values()), timeout)):
            timeout = _LONGEST_SECONDS
        return original(self, death_sig, timeout)

    api.PContext.close = close
