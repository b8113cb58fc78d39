"""A job's state, from its live objects to plain data and back."""

import logging
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch

from torchward.checkpoint import names
from torchward.checkpoint.state import devices, loaders, rng, values
from torchward.checkpoint.state.values import Path
from torchward.findings.units import count

log = logging.getLogger("torchward")

State = MutableMapping[str, Any]

_NO_MODELS = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler)
_COMPILED = "_orig_mod"
_WRAPPERS = frozenset({_COMPILED, "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})


def live_objects(state: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The things in `state` that are restored in place, at any depth. All else is a plain value."""
    for key, value in values.items(state):
        if _is_live(value):
            yield (*path, key), value
        elif values.is_container(value):
            yield from live_objects(value, (*path, key))


def prepare(state: State) -> None:
    """Refuse, before any work is done, a state that could not be saved."""
    _require_state(state)
    live = dict(live_objects(state))
    plain = values.transform(dict(state), lambda path, value: None if _is_live(value) else value)
    values.to_loadable(plain, (), [], note_devices=False)
    for value in live.values():
        if loaders.is_stateful_loader(value):
            loaders.prepare_workers(value)


def warn_of_copies(state: State) -> None:
    """With `model.state_dict()` in the place of the model, a loop would resume on fresh weights."""
    if all(loaders.is_stateful_loader(value) or isinstance(value, _NO_MODELS) for _, value in live_objects(state)):
        for key, value in state.items():
            if isinstance(value, dict) and hasattr(value, "_metadata"):
                log.warning(
                    "torchward: %s is a model's state_dict(), which a restore does not load into the model. "
                    "Put the model itself in state.",
                    values.name_of((key,)),
                )


def capture(state: State, step: int, metrics: Mapping[str, float], ranks: int) -> dict[str, Any]:
    """`state` as data, with torchward's own entry. Its tensors are still the live ones."""
    _require_state(state)
    conversions: list[values.Conversion] = []
    loader_extras = {}

    def data_of(value: Any, path: Path) -> Any:
        places_its_tensors = isinstance(value, torch.nn.Module | torch.optim.Optimizer)
        if loaders.is_stateful_loader(value):
            value, loader_extras[path] = loaders.capture(value)
        elif rng.is_generator(value):
            value = rng.capture_generator(value)
        elif isinstance(value, torch.nn.Module):
            value = _module_state(value)
        elif _is_live(value):
            value = value.state_dict()
        elif _holds_live(value):
            return values.rebuild(value, lambda key, item: data_of(item, (*path, key)))
        return values.to_loadable(value, path, conversions, note_devices=not places_its_tensors)

    data = {key: data_of(value, (key,)) for key, value in state.items()}
    data[names.KEY] = {
        "version": names.VERSION,
        "step": step,
        "ranks": ranks,
        "metrics": dict(metrics),
        "rng": rng.capture_globals(),
        "loaders": loader_extras,
        "conversions": conversions,
    }
    return data


def require_same_keys(state: Any, data: Any, source: str, path: Path = ()) -> None:
    """Raise unless all that was saved has a place to go, and all that needs restoring was saved."""
    saved = {key for key, _ in values.items(data)} if values.is_container(data) else set()
    if not path:
        saved.discard(names.KEY)
    wanted = {key for key, _ in values.items(state)}
    problems = [
        *(f"holds {values.name_of((*path, key))}, which this job lacks" for key in sorted(saved - wanted, key=str)),
        *(f"lacks {values.name_of((*path, key))}" for key in sorted(wanted - saved, key=str)),
    ]
    if problems:
        raise ValueError(
            f"{source} {', and '.join(problems)}. Resume with the keys that were saved, or use another folder."
        )
    for key, value in values.items(state):
        if _holds_live(value):
            require_same_keys(value, data[key], source, (*path, key))


def apply(state: State, data: dict[str, Any], *, rank: int, ranks: int) -> None:
    """Load `data` into `state`. Its tensors are already sharded as those in `state` are."""
    header = data.get(names.KEY)
    saved_ranks = ranks if header is None else header["ranks"]
    if header is not None:
        data = values.from_loadable(data, header["conversions"])
    saved_devices = {path: name for path, kind, name in (header or {}).get("conversions", ()) if kind == "device"}
    modules = [value for _, value in live_objects(state) if isinstance(value, torch.nn.Module)]
    in_use = list(dict.fromkeys(parameter.device for module in modules for parameter in module.parameters()))

    def on_own_devices(saved: Any, live: Any, path: Path) -> Any:
        def move(inner: Path, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or values.is_sharded(leaf) or leaf.is_meta:
                return leaf
            was, own = torch.device(saved_devices.get((*path, *inner), "cpu")), values.find(live, inner)
            own = own if isinstance(own, torch.Tensor) else None
            return leaf.to(devices.choose_device(was, own, leaf.shape, in_use, devices.device_count(was.type)))

        return values.transform(saved, move)

    def restored(current: Any, saved: Any, path: Path) -> Any:
        if loaders.is_stateful_loader(current):
            extras = None if header is None else header["loaders"].get(path)
            loaders.restore(current, _loader_position(current, saved, extras, path, saved_ranks, ranks), extras)
        elif rng.is_generator(current):
            if rank < saved_ranks:
                rng.restore_generator(current, saved)
        elif isinstance(current, torch.nn.Module):
            _load_module(current, saved)
        elif isinstance(current, torch.optim.Optimizer):
            current.load_state_dict(saved)
        elif _is_live(current):
            current.load_state_dict(on_own_devices(saved, current.state_dict(), path))
        elif _holds_live(current):
            if isinstance(current, tuple):
                return values.rebuild(current, lambda key, item: restored(item, saved[key], (*path, key)))
            for key, item in values.items(current):
                current[key] = restored(item, saved[key], (*path, key))
        else:
            saved = on_own_devices(saved, current, path)
            return values.transform(saved, lambda inner, leaf: _keeping_parameter(values.find(current, inner), leaf))
        return current

    for key, value in list(state.items()):
        state[key] = restored(value, data[key], (key,))
    if header is not None and rank < saved_ranks:  # A new rank keeps its own seed, or it would repeat rank 0.
        rng.restore_globals(header["rng"])


def parameter_names(module: torch.nn.Module) -> dict[int, str]:
    """By each parameter's id, its name in the module's saved state."""
    return {
        id(parameter): ".".join(part for part in name.split(".") if part not in _WRAPPERS)
        for name, parameter in _unwrapped(module).named_parameters()
    }


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """In the order by which the optimizer's state numbers them."""
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def templates(state: State) -> dict[Path, Any]:
    """By path, each sharded tensor of the live state. An optimizer's state, which may be empty yet, has none."""
    found: dict[Path, Any] = {}

    def note(path: Path, value: Any) -> None:
        if values.is_sharded(value):
            found[path] = value

    if "torch.distributed.tensor" in sys.modules:
        values.transform(dict(state), note)
        for path, value in live_objects(state):
            if isinstance(value, torch.nn.Module):
                values.transform(_module_state(value), note, path)
            elif isinstance(value, torch.optim.Optimizer):
                for index, parameter in enumerate(parameters_of(value)):
                    note((*path, "state", index), parameter)
            elif not loaders.is_stateful_loader(value) and not rng.is_generator(value):
                values.transform(value.state_dict(), note, path)
    return found


def _is_live(value: object) -> bool:
    return (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")) or rng.is_generator(value)


def _holds_live(value: object) -> bool:
    return values.is_container(value) and any(True for _ in live_objects(value))


def _require_state(state: object) -> None:
    if not isinstance(state, MutableMapping) or not all(isinstance(key, str) for key in state):
        raise TypeError('state must be a dict with strings as its keys, such as {"model": model, "optim": optim}.')
    if names.KEY in state:
        raise ValueError(f"The key {names.KEY!r} is torchward's own in a checkpoint. Give yours another name.")
    for key, value in state.items():
        if isinstance(value, torch.utils.data.DataLoader) and not _is_live(value):
            raise TypeError(
                f"{values.name_of((key,))} is a DataLoader, which cannot tell its place in an epoch. "
                "Use torchdata.stateful_dataloader.StatefulDataLoader, which takes the same arguments."
            )


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return _unwrapped(module.module)
    inner = dict(module.named_children()).get(_COMPILED)
    return module if inner is None else _unwrapped(inner)


def _plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != _COMPILED)


def _module_state(module: torch.nn.Module) -> Any:
    """Under the names that the module has without DDP and `torch.compile`, so that it loads with or without them."""
    state = _unwrapped(module).state_dict()
    if not any(_COMPILED in name for name in state):
        return state
    renamed: Any = OrderedDict((_plain_name(name), value) for name, value in state.items())
    renamed._metadata = {_plain_name(name): value for name, value in getattr(state, "_metadata", {}).items()}
    return renamed


def _load_module(module: torch.nn.Module, saved: Any) -> None:
    module = _unwrapped(module)
    if any(name.endswith(_COMPILED) for name, _ in module.named_modules()):
        live = module.state_dict()
        live_names = {_plain_name(name): name for name in live}
        versions = getattr(saved, "_metadata", {})
        saved = OrderedDict((live_names.get(name, name), value) for name, value in saved.items())
        saved._metadata = {name: versions.get(_plain_name(name), {}) for name in getattr(live, "_metadata", {})}
    module.load_state_dict(saved)


def _keeping_parameter(current: Any, saved: Any) -> Any:
    """An optimizer goes on training the tensor that it was given, so that one is filled and not replaced."""
    trained = isinstance(current, torch.Tensor) and current.requires_grad and current.is_leaf
    if not (trained and isinstance(saved, torch.Tensor) and saved.shape == current.shape):
        return saved
    current.detach().copy_(saved.detach())
    return current


def _loader_position(
    loader: Any, saved: dict[str, Any], extras: dict[str, Any] | None, path: Path, saved_ranks: int, ranks: int
) -> dict[str, Any]:
    saved_workers = loader.num_workers if extras is None else extras["workers"]
    if not saved or (saved_ranks, saved_workers) == (ranks, loader.num_workers):
        return saved
    was, now = count(saved_workers, "worker"), loader.num_workers
    if saved_ranks != ranks:
        was, now = count(saved_ranks, "rank"), ranks
    log.warning("torchward: %s starts its epoch afresh: it had %s, and now has %d", values.name_of(path), was, now)
    return {}
