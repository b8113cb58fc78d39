"""Recording which libraries were in an unsafe state at a fork. `run` mentions them only if a worker then dies."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torchward.findings import Confidence
from torchward.guard import internals
from torchward.guard.safety import contained
from torchward.record import channel, events


@dataclass(frozen=True)
class ForkHazard:
    """A state that a fork may break. Most jobs fork safely after starting CUDA, so only a sure failure is `likely`."""

    cause: str
    confidence: Confidence
    state: str
    consequence: str


def find_hazards(modules: Mapping[str, Any], platform: str) -> list[ForkHazard]:
    """Inspect the modules that are already imported, without importing or initializing anything."""

    def lookup(module: str, name: str) -> Any:
        return getattr(modules.get(module), "__dict__", {}).get(name)

    found = []
    if internals.is_cuda_started(modules):
        consequence = "A forked child cannot use it."
        found.append(ForkHazard("cuda-after-fork", "possible", "CUDA had been started", consequence))
    # https://github.com/matplotlib/matplotlib/issues/15410
    matplotlib = str(lookup("matplotlib", "__version__"))
    fonts = lookup("matplotlib.font_manager", "_get_font")
    if matplotlib.startswith(("3.1.", "3.2.")) and matplotlib != "3.1.0" and fonts and fonts.cache_info().currsize:
        consequence = "From 3.1.1 to 3.2 it closes them in a forked child, which aborts. Version 3.3 fixes that."
        confidence: Confidence = "likely" if platform == "darwin" else "possible"
        found.append(ForkHazard("fork-unsafe", confidence, f"matplotlib {matplotlib} had fonts open", consequence))
    runtimes = {
        "JAX": lookup("jax._src.xla_bridge", "_backends"),
        "TensorFlow": getattr(lookup("tensorflow.python.eager.context", "_context"), "_context_handle", None),
    }
    for name in [name for name, started in runtimes.items() if started]:
        found.append(
            ForkHazard("fork-unsafe", "possible", f"{name} had been started", "Its threads do not survive a fork.")
        )
    return found


def install(torch: ModuleType) -> None:
    reported: set[ForkHazard] = set()

    def before_fork() -> None:
        with contained("the record of unsafe forks"):
            for hazard in find_hazards(sys.modules, sys.platform):
                if hazard not in reported:
                    reported.add(hazard)
                    _report(hazard)

    if sys.platform != "win32":
        os.register_at_fork(before=before_fork)


def _report(hazard: ForkHazard) -> None:
    from torchward import causes
    from torchward.host.platforms import current_platforms

    finding = causes.finding(
        hazard.cause,
        f"{hazard.state} when the workers were forked.",
        confidence=hazard.confidence,
        situation=causes.Situation(current_platforms()),
        details=[hazard.consequence],
    )
    channel.send(events.UnsafeFork(finding))
