"""Gradients that have accumulated since the optimizer's last step.

Those that a step has used are not saved, unless the job has been seen to add to such gradients instead of zeroing them.
"""

import functools
import weakref
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchward.checkpoint import internals
from torchward.checkpoint.state import models, values

_UNREDUCED = "_unreduced"  # A suffix to the parameter's name.

# For each optimizer, the gradients that its last step used, with their write counts at that time.
_used: "weakref.WeakKeyDictionary[Any, list[tuple[weakref.ref[torch.Tensor], int | None]]]"
_used = weakref.WeakKeyDictionary()
_keeps_gradients: "weakref.WeakSet[Any]" = weakref.WeakSet()
_hooks: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


@functools.cache
def watch_optimizer_steps() -> None:
    """Start noting which gradients are used. Until an optimizer's next step, all of its gradients would be saved."""
    register_optimizer_step_post_hook(_note_used_gradients)


def are_kept(objects: Iterable[tuple[object, Any]]) -> bool:
    return any(each in _keeps_gradients for _, each in objects if isinstance(each, torch.optim.Optimizer))


def keep(objects: Iterable[tuple[object, Any]]) -> None:
    _keeps_gradients.update(each for _, each in objects if isinstance(each, torch.optim.Optimizer))


def capture(
    parameters: Mapping[str, torch.Tensor], modules: Iterable[torch.nn.Module]
) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Return the accumulated gradients by parameter name, and the names of those that are all zeros."""
    steps = [step for optimizer, step in _used.items() if optimizer not in _keeps_gradients]
    used = {(id(gradient()), count) for step in steps for gradient, count in step if count is not None}
    accumulated, zeroed = {}, []
    for name, parameter in parameters.items():
        gradient = parameter.grad if parameter.is_leaf else None
        if gradient is None or (id(gradient), internals.write_count(gradient)) in used:
            continue
        # All ranks must make the same choice for a sharded gradient, so that one is always saved.
        if values.is_dense(gradient) and not values.is_sharded(gradient) and not gradient.any():
            zeroed.append(name)
        else:
            accumulated[name] = gradient.detach()
    for name, fsdp_parameter in _fsdp_parameters(parameters, modules).items():
        if (gradient := internals.unreduced_gradient(fsdp_parameter)) is not None:
            if values.is_sharded(gradient):
                raise NotImplementedError(
                    f"The gradient of {name} is both tensor-parallel and not yet reduced by FSDP2, and cannot be "
                    "saved. Make each step a whole optimizer update, or leave set_requires_gradient_sync on."
                )
            accumulated[name + _UNREDUCED] = gradient.detach()
    return accumulated, zeroed


def restore(
    parameters: Mapping[str, torch.Tensor],
    modules: Iterable[torch.nn.Module],
    accumulated: Mapping[str, torch.Tensor],
    zeroed: Iterable[str],
) -> None:
    """Give each parameter the gradient that was saved for it, and clear all others."""
    zeroed = set(zeroed)
    for name, parameter in parameters.items():
        if (saved := accumulated.get(name)) is None:
            parameter.grad = torch.zeros_like(parameter) if name in zeroed else None
        elif values.is_dense(saved):  # A gradient should have the strides of its parameter.
            parameter.grad = torch.empty_like(parameter, dtype=saved.dtype).copy_(saved)
        else:
            parameter.grad = saved.to(parameter.device)
    for name, fsdp_parameter in _fsdp_parameters(parameters, modules).items():
        saved = accumulated.get(name + _UNREDUCED)
        internals.set_unreduced_gradient(fsdp_parameter, None if saved is None else saved.to(parameters[name].device))


def _fsdp_parameters(parameters: Mapping[str, torch.Tensor], modules: Iterable[torch.nn.Module]) -> dict[str, Any]:
    by_id = {id(sharded): each for module in modules for sharded, each in internals.fsdp_parameters(module)}
    return {name: by_id[id(parameter)] for name, parameter in parameters.items() if id(parameter) in by_id}


def _note_used_gradients(optimizer: torch.optim.Optimizer, args: object, kwargs: object) -> None:
    if not torch.compiler.is_compiling():  # A compiled step must not break its graph here.
        gradients = [parameter.grad for parameter in models.optimizer_parameters(optimizer)]
        used = [(weakref.ref(each), internals.write_count(each)) for each in gradients if each is not None]
        if isinstance(optimizer, Hashable):
            _used[optimizer] = used
            _watch_next_backward(optimizer)


def _watch_next_backward(optimizer: torch.optim.Optimizer) -> None:
    """Find out from one parameter whether the next backward pass adds to a gradient that has not been zeroed."""
    if (earlier := _hooks.pop(optimizer, None)) is not None:
        earlier.remove()
    candidates = (
        each for each in models.optimizer_parameters(optimizer) if each.requires_grad and each.grad is not None
    )
    if optimizer in _keeps_gradients or (parameter := next(candidates, None)) is None or parameter.grad is None:
        return
    owner, gradient, count = weakref.ref(optimizer), weakref.ref(parameter.grad), internals.write_count(parameter.grad)

    def check(parameter: Any) -> None:
        now = parameter.grad
        if count is not None and id(now) == id(gradient()) and internals.write_count(now) == count + 1:
            _keeps_gradients.update(filter(None, [owner()]))

    _hooks[optimizer] = parameter.register_post_accumulate_grad_hook(check)
