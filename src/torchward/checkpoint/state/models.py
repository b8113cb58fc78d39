"""Models and their parameters, under the names that they have without DDP and `torch.compile`."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch

from torchward.checkpoint.internals import COMPILED_MODULE, STATE_DICT_METADATA, WRAPPED_MODULES
from torchward.checkpoint.state import values
from torchward.checkpoint.state.values import KeyPath


def state_dict(model: torch.nn.Module) -> Any:
    """Return the model's state under names that load with or without its wrappers."""
    state = _unwrap(model).state_dict()
    if not any(COMPILED_MODULE in name for name in state):
        return state
    renamed = OrderedDict((_uncompiled_name(name), value) for name, value in state.items())
    setattr(renamed, STATE_DICT_METADATA, {_uncompiled_name(name): value for name, value in _versions(state).items()})
    return renamed


def load_state_dict(model: torch.nn.Module, saved: Any) -> None:
    model = _unwrap(model)
    if any(name.endswith(COMPILED_MODULE) for name, _ in model.named_modules()):
        live, versions = model.state_dict(), _versions(saved)
        live_names = {_uncompiled_name(name): name for name in live}
        saved = OrderedDict((live_names.get(name, name), value) for name, value in saved.items())
        setattr(
            saved, STATE_DICT_METADATA, {name: versions.get(_uncompiled_name(name), {}) for name in _versions(live)}
        )
    model.load_state_dict(saved)


def is_state_dict(value: object) -> bool:
    return isinstance(value, dict) and hasattr(value, STATE_DICT_METADATA)


def is_trainable(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf


def optimizer_parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return the parameters in the order in which the optimizer's `state_dict` numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def all_parameters(objects: Iterable[tuple[KeyPath, Any]]) -> dict[str, torch.Tensor]:
    """Return each parameter of the models, optimizers and tensors in `objects` once, under a name like `model.bias`."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for path, value in sorted(objects, key=lambda item: not isinstance(item[1], torch.nn.Module)):
        named: Iterable[tuple[object, torch.Tensor]] = [("tensor", value)] if is_trainable(value) else []
        if isinstance(value, torch.nn.Module):
            named = _named_parameters(value)
        elif isinstance(value, torch.optim.Optimizer):
            named = enumerate(optimizer_parameters(value))
        for name, parameter in named:
            found.setdefault(id(parameter), (".".join(map(str, (*path, name))), parameter))
    return dict(found.values())


def optimizer_item_names(objects: list[tuple[KeyPath, Any]]) -> dict[KeyPath, str | list[str]]:
    """Return the parameter names that `get_state_dict` would put in place of the optimizers' parameter numbers.

    A key of an optimizer's `state` maps to one name, and the `params` of each of its groups to a list of names.
    """
    models = [model for _, model in reversed(objects) if isinstance(model, torch.nn.Module)]
    known = {id(parameter): name for model in models for name, parameter in _named_parameters(model)}
    names: dict[KeyPath, str | list[str]] = {}
    for path, optimizer in objects:
        if isinstance(optimizer, torch.optim.Optimizer):
            found = [known.get(id(parameter), "") for parameter in optimizer_parameters(optimizer)]
            if all(found) and len(set(found)) == len(found):
                names |= {(*path, "state", index): name for index, name in enumerate(found)}
                for index, group in enumerate(optimizer.param_groups):
                    names[(*path, "param_groups", index, "params")] = [known[id(each)] for each in group["params"]]
    return names


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Return whether no tensor holds a NaN or an infinity. This reads each once, and waits once for each device."""
    extremes: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in filter(values.is_dense, tensors):
        part = values.local_part(tensor)
        part = torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
        if part.is_floating_point() and part.numel() and part.element_size() > 1:  # `aminmax` takes no 8-bit floats.
            extremes.setdefault(part.device, []).extend(torch.aminmax(part))
    return all(bool(torch.stack(found).isfinite().all()) for found in extremes.values())


def named_modules(model: torch.nn.Module) -> list[tuple[str, torch.nn.Module]]:
    return [(_unwrapped_name(name), module) for name, module in _unwrap(model).named_modules()]


def _named_parameters(model: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [(_unwrapped_name(name), parameter) for name, parameter in _unwrap(model).named_parameters()]


def _unwrapped_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPED_MODULES)


def _unwrap(model: torch.nn.Module) -> torch.nn.Module:
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrap(model.module)
    inner = dict(model.named_children()).get(COMPILED_MODULE)
    return model if inner is None else _unwrap(inner)


def _uncompiled_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != COMPILED_MODULE)


def _versions(state: Any) -> dict[str, Any]:
    return getattr(state, STATE_DICT_METADATA, {})
