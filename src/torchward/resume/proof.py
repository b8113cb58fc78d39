"""Recording the steps that follow a snapshot, and comparing a resumed job's steps with them."""

import math
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from torchward.checkpoint.distributed.ranks import world_size
from torchward.checkpoint.state import values
from torchward.resume import internals
from torchward.resume.state import generators
from torchward.resume.state.kinds import tensors
from torchward.serialization import checksums

STEPS = 3
"""One would prove little, since its batch may be among the restored variables."""

# Relative tolerances of the loss, and of inputs such as a hidden state or an optimizer's moments in half precision.
_TOLERANCES = (1e-3, 2e-2)
# On the same CPU only the order of a parallel sum can differ. More than that means that some state was lost.
_TOLERANCES_ON_SAME_CPU = (3e-5, 1e-3)
_SAMPLED_VALUES = 4096

Digest = list[Any]
"""Of some tensors: their CRC, then the norm of a sample of their values and its projection on a fixed direction."""


@dataclass
class Proof:
    """What a job did after a snapshot, as JSON values. `state` is None until it is complete."""

    steps: list[dict[str, Any]] = field(default_factory=list)
    state: dict[str, Digest] | None = None
    cpu: str | None = None  # What decides the last bits of the results. None if an accelerator is in use.
    at_end: bool = False  # Whether the loop ended first, perhaps by an exception in the middle of a step.


@dataclass(frozen=True)
class ReplayVerdict:
    """`name` is "exact", "close", "unverified" or "refused". The details are sentences."""

    name: str
    details: list[str]


class ProofRecorder:
    """Records steps until `finish`. `watched` is as in `CapturedObjects`."""

    def __init__(self, watched: list[tuple[str, Any, list[str] | None]], *, with_inputs: bool = True) -> None:
        self.proof = Proof(cpu=_describe_cpu())
        self._watched = watched
        self._inputs: Digest | None = None
        self._hook = None
        if with_inputs and not internals.has_compiled_anything():  # A new hook would make it compile again.
            self._hook = torch.nn.modules.module.register_module_forward_pre_hook(self._on_forward)

    def on_step(self, loss: Any) -> None:
        losses = [each.detach() for each in _tensors_in(loss)]
        value = sum(float(values.local_part(each).real.float().sum()) for each in losses)
        step = {"inputs": self._inputs, "loss": value, "loss_crc": digest(losses)[0], "generators": _generators()}
        self.proof.steps.append(step)
        self._inputs = None

    def finish(self, *, at_end: bool) -> Proof:
        self.cancel()
        self.proof.at_end = at_end
        self.proof.state = {name: digest(_state_of(each, parts)) for name, each, parts in self._watched}
        self._watched = []
        return self.proof

    def cancel(self) -> None:
        if self._hook is not None:
            self._hook.remove()

    def _on_forward(self, module: torch.nn.Module, arguments: Any) -> None:
        if not torch.compiler.is_compiling() and self._inputs is None:
            found = [each for each in _tensors_in(arguments) if not internals.is_transformed(each)]
            self._inputs = digest(found) if found else None


def digest(found: list[torch.Tensor]) -> Digest:
    """Training waits for this, so it reads each tensor once and spends few calls of torch on each."""
    crc, samples = 0, []
    with torch.no_grad():
        parts = [values.local_part(tensor) for tensor in found]
        plain = {i: part for i, part in enumerate(parts) if tensors.is_plain_tensor(part) and not part.is_meta}
        dense = {i: part for i, part in plain.items() if part.is_contiguous() and (part.is_cpu or part.is_cuda)}
        crcs = dict(zip(dense, checksums.crcs(list(dense.values())), strict=True))
        for index, part in enumerate(parts):
            crc = zlib.crc32(b"%d" % (crcs[index] if index in crcs else tensors.checksum(part)), crc)
            if index in plain and part.numel():
                samples.append(part.reshape(-1)[:: max(part.numel() // _SAMPLED_VALUES, 1) | 1].cpu().real.double())
        direction = torch.arange(max(map(len, samples), default=0), device="cpu").double().square().cos()
        squares = projection = 0.0
        for sample in samples:
            finite = sample.nan_to_num(0, 0, 0)
            squares += float(finite.dot(finite))
            projection += float(finite.dot(direction[: len(finite)]))
    return [crc, math.sqrt(squares), projection]


def compare(recorded: Proof, replayed: Proof) -> ReplayVerdict:
    """Decide whether the replayed steps are the recorded ones."""
    differences, largest, is_exact = [], 0.0, True
    is_same_cpu = recorded.cpu is not None and recorded.cpu == replayed.cpu
    loss_tolerance, tolerance = _TOLERANCES_ON_SAME_CPU if is_same_cpu else _TOLERANCES
    for number, (first, second) in enumerate(zip(recorded.steps, replayed.steps, strict=False), 1):
        if first["inputs"] and second["inputs"] and first["inputs"][0] != second["inputs"][0]:
            is_exact = False
            if not _is_near(first["inputs"], second["inputs"], tolerance):
                differences.append(f"replayed step {number} has other inputs")
        if drifted := [name for name, crc in first["generators"].items() if second["generators"].get(name, crc) != crc]:
            differences.append(f"in replayed step {number}, other random numbers were drawn ({', '.join(drifted)})")
        if first["loss_crc"] != second["loss_crc"]:
            is_exact, one, other = False, first["loss"], second["loss"]
            error = abs(one - other) / max(abs(one), abs(other), 1e-12)
            largest = max(largest, error)
            if not (error <= loss_tolerance or abs(one - other) < 1e-7):
                differences.append(f"the loss of replayed step {number} is {other:.6g}, and was {one:.6g}")
    if len(replayed.steps) < len(recorded.steps):
        differences.append(f"the loop ended after {len(replayed.steps)} of {len(recorded.steps)} steps")
    has_states = recorded.state is not None and len(replayed.steps) == len(recorded.steps)
    has_states = has_states and recorded.at_end == replayed.at_end
    for name, before in (recorded.state or {}).items() if has_states else ():
        if (after := (replayed.state or {}).get(name)) is None or before[0] != after[0]:
            is_exact = False
            if after is None or not _is_near(before, after, tolerance):
                differences.append(f"{name} is different after the replayed steps")
    if differences:
        return ReplayVerdict("refused", differences)
    if not has_states:
        return ReplayVerdict("unverified", [])
    if is_exact:
        return ReplayVerdict("exact", [])
    return ReplayVerdict("close", [f"The loss differs by at most {largest:.1e} of its value."])


def _describe_cpu() -> str | None:
    if generators.capture_globals().keys() - generators.capture_cpu().keys():
        return None
    model = ""
    with suppress(OSError, StopIteration), open("/proc/cpuinfo") as file:
        model = next(line for line in file if line.startswith(("model name", "CPU part"))).partition(":")[2].strip()
    return f"{model}, torch {torch.__version__}, {torch.get_num_threads()} threads, {world_size()} ranks"


def _is_near(one: Digest, other: Digest, tolerance: float) -> bool:
    tolerance *= max(one[1], other[1])
    return bool(abs(one[1] - other[1]) <= tolerance and abs(one[2] - other[2]) <= tolerance)


def _generators() -> dict[str, int]:
    return {name: zlib.crc32(repr(state).encode()) for name, state in generators.capture_cpu().items()}


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [each for _, each in values.walk([value]) if isinstance(each, torch.Tensor)]


def _state_of(holder: Any, names: list[str] | None) -> list[torch.Tensor]:
    if isinstance(holder, torch.optim.Optimizer):
        groups = holder.param_groups
        rates = [torch.tensor(float(group["lr"]), dtype=torch.float64) for group in groups if group.get("lr")]
        return rates + _tensors_in([holder.state.get(each) for group in groups for each in group["params"]])
    if isinstance(holder, torch.nn.Module):
        named = dict(holder.named_parameters()) | dict(holder.named_buffers())
        found = [named[name] for name in names or () if name in named]
    else:
        found = _tensors_in(holder)
    return found + [each.grad for each in found if each.is_leaf and each.grad is not None]
