"""Modules that a job has put in `eval()` or `train()` mode, and parameters that it has frozen or unfrozen.

A `state_dict` has neither. Only changes since the job's start are saved, so a later job may choose its own.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from torchward.checkpoint.state import models
from torchward.checkpoint.state.values import KeyPath

_Objects = list[tuple[KeyPath, Any]]


def read(objects: _Objects) -> dict[str, bool]:
    return {name: getattr(owner, attribute) for name, owner, attribute in _flags(objects)}


def capture(objects: _Objects, initial: Mapping[str, bool], *, at_end_of_step: bool) -> dict[str, bool]:
    """A job that calls `save` itself may do so between `eval()` and `train()`, and resume after the latter."""
    evaluating = [] if at_end_of_step else [each for _, each in objects if getattr(each, "training", None) is False]
    passing = {id(module) for model in evaluating if isinstance(model, torch.nn.Module) for module in model.modules()}
    now = {name: getattr(owner, attribute) for name, owner, attribute in _flags(objects) if id(owner) not in passing}
    return {name: value for name, value in now.items() if initial.get(name, value) != value}


def restore(objects: _Objects, changed: Mapping[str, bool]) -> None:
    for name, owner, attribute in _flags(objects) if changed else ():
        if name in changed:
            setattr(owner, attribute, changed[name])


def _flags(objects: _Objects) -> Iterator[tuple[str, Any, str]]:
    for path, model in objects:
        for name, module in models.named_modules(model) if isinstance(model, torch.nn.Module) else ():
            yield ".".join(filter(None, (*map(str, path), name, "training"))), module, "training"
    for name, parameter in models.all_parameters(objects).items():
        yield f"{name}.requires_grad", parameter, "requires_grad"
