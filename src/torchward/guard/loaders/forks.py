"""What was unsafe when a process forked. `run` brings it up only if a worker then dies."""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torchward.findings import Confidence
from torchward.guard.safety import contained
from torchward.record import channel


@dataclass(frozen=True)
class Hazard:
    """Most jobs fork with CUDA started and come to no harm, so only a library that always breaks is `likely`."""

    cause: str
    confidence: Confidence
    state: str
    harm: str


def hazards(modules: Mapping[str, Any], platform: str) -> list[Hazard]:
    """Reads what is already loaded, and starts nothing."""

    def peek(module: str, name: str) -> Any:
        return getattr(modules.get(module), "__dict__", {}).get(name)

    found = []
    if peek("torch.cuda", "_initialized"):
        found.append(Hazard("cuda-after-fork", "possible", "CUDA had been started", "A forked child cannot use it."))
    matplotlib = str(peek("matplotlib", "__version__"))
    fonts = peek("matplotlib.font_manager", "_get_font")
    if matplotlib.startswith(("3.1.", "3.2.")) and matplotlib != "3.1.0" and fonts and fonts.cache_info().currsize:
        harm = "From 3.1.1 to 3.2 it closes them in a forked child, which aborts. Version 3.3 is cured."
        confidence: Confidence = "likely" if platform == "darwin" else "possible"
        found.append(Hazard("fork-unsafe", confidence, f"matplotlib {matplotlib} had fonts open", harm))
    runtimes = {
        "JAX": peek("jax._src.xla_bridge", "_backends"),
        "TensorFlow": getattr(peek("tensorflow.python.eager.context", "_context"), "_context_handle", None),
    }
    for name in [name for name, started in runtimes.items() if started]:
        found.append(
            Hazard("fork-unsafe", "possible", f"{name} had been started", "Its threads do not survive a fork.")
        )
    return found


def install(torch: ModuleType) -> None:
    told: set[Hazard] = set()

    def before_fork() -> None:
        with contained("the record of unsafe forks"):
            for hazard in hazards(sys.modules, sys.platform):
                if hazard not in told:
                    told.add(hazard)
                    _tell(hazard)

    if sys.platform != "win32":
        os.register_at_fork(before=before_fork)


def _tell(hazard: Hazard) -> None:
    from torchward import causes
    from torchward.host.platforms import current_platforms

    finding = causes.finding(
        hazard.cause,
        f"{hazard.state} when the workers were forked.",
        confidence=hazard.confidence,
        situation=causes.Situation(current_platforms()),
        details=[hazard.harm],
    )
    channel.send("fork", finding=finding.to_dict())
