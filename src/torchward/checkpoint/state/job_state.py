"""Capturing a job's live objects as data, and restoring them from it."""

from collections.abc import Collection, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch

from torchward.checkpoint import internals, layout
from torchward.checkpoint.notices import notify
from torchward.checkpoint.state import gradients, loaders, models, modes, rng, values
from torchward.checkpoint.state.in_place import InitialValues, ValueRestorer
from torchward.checkpoint.state.values import KeyPath, describe
from torchward.findings.debug import debug
from torchward.findings.units import count

StateDict = MutableMapping[str, Any]


@dataclass(frozen=True)
class CapturedState:
    """One rank's state as data. Its tensors are still the live ones, so it must be saved before the job goes on.

    Attributes:
        data: The keys of `state`, and torchward's header. `torch.load(weights_only=True)` can load all of it.
        finite: Whether the parameters hold no NaN and no infinity.
        optimizer_names: The names under which a sharded checkpoint stores the optimizers' states.
    """

    data: dict[str, Any]
    finite: bool
    optimizer_names: dict[KeyPath, str | list[str]]


class JobState:
    """A job's `state` dict, to capture and restore. Create it before the first step.

    A *stateful object* is a random number generator, or has `state_dict` and `load_state_dict`. Everything else in
    `state` is a *plain value*.

    Args:
        state: The dict, which a restore changes in place.
        earlier: The job's first `JobState`, which knows the objects that `state` started with.

    Raises:
        TypeError: `state` is not a dict with string keys.
        ValueError: `state` has the key "torchward".
    """

    def __init__(self, state: StateDict, *, earlier: "JobState | None" = None) -> None:
        if not isinstance(state, MutableMapping) or not all(isinstance(key, str) for key in state):
            raise TypeError('state must be a dict with strings as its keys, such as {"model": model, "optim": optim}.')
        if layout.HEADER in state:
            raise ValueError(f"The key {layout.HEADER!r} is reserved in a checkpoint. Give yours another name.")
        self.state = state
        self._initial_values: InitialValues = InitialValues(state) if earlier is None else earlier._initial_values
        self._initial_modes: dict[str, bool] = (
            modes.read(self._objects()) if earlier is None else earlier._initial_modes
        )
        gradients.watch_optimizer_steps()

    def prepare(self) -> None:
        """Start tracking the loaders, and raise `TypeError` now for a value that could not be restored."""
        _track_loaders(self._objects())
        plain = values.transform(dict(self.state), lambda path, value: None if _is_stateful(value) else value)
        values.to_loadable(plain, (), [])

    def track_current_epochs(self) -> None:
        """Call this before the first step if the script may have made an iterator over a loader already."""
        for _, loader in self._objects():
            if internals.is_supported_loader(loader):
                loaders.track_current_epoch(loader)

    def warn_about_state_dicts(self) -> None:
        """Warn if `state` has a model's `state_dict()` and no model, which suggests that it was meant as the model."""
        not_models = (torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, torch.utils.data.DataLoader)
        if all(isinstance(value, not_models) for _, value in self._objects() if _is_stateful(value)):
            for key, value in self.state.items():
                if models.is_state_dict(value):
                    notify(
                        f"{describe((key,))} is a model's state_dict(), and a restore cannot call load_state_dict() "
                        "for it. Put the model and its optimizer themselves in state."
                    )

    def capture(self, *, at_end_of_step: bool = False) -> CapturedState:
        """Return the state as it is now, with the accumulated gradients and the global generators."""
        replaced = self._initial_values.still_used_elsewhere(self.state)
        _track_loaders(objects := self._objects())
        conversions: list[values.Conversion] = []
        loader_extras = {}

        def capture_value(value: Any, path: KeyPath) -> Any:
            places_own_tensors = isinstance(value, torch.nn.Module | torch.optim.Optimizer)
            if internals.is_supported_loader(value):
                value, extras = loaders.capture(value)
                loader_extras[path] = values.to_loadable(extras, (layout.HEADER, "loaders", path), conversions)
            elif rng.is_generator(value):
                value = rng.capture(value)
            elif _is_stateful(value):
                value = models.state_dict(value) if isinstance(value, torch.nn.Module) else value.state_dict()
            elif _holds_stateful(value):
                captured = values.rebuild(value, lambda key, item: capture_value(item, (*path, key)))
                return captured if isinstance(captured, dict | tuple) else list(captured)
            return values.to_loadable(value, path, conversions, record_devices=not places_own_tensors)

        data = {key: capture_value(value, (key,)) for key, value in self.state.items()}
        parameters = models.all_parameters(objects)
        accumulated, zeroed = gradients.capture(parameters, _modules(objects))
        data[layout.HEADER] = {
            "rng": rng.capture_globals(),
            "loaders": loader_extras,
            "conversions": conversions,
            "gradients": accumulated,
            "zero_gradients": zeroed,
            "keeps_gradients": gradients.are_kept(objects),
            "modes": modes.capture(objects, self._initial_modes, at_end_of_step=at_end_of_step),
            "replaced": replaced,
        }
        # A state without parameters has its weights as plain tensors. A scalar there may be a best loss of infinity.
        weights = parameters.values() or [value for _, value in values.walk(data) if getattr(value, "ndim", 0)]
        return CapturedState(data, models.are_finite(weights), models.optimizer_item_names(objects))

    def missing_keys(self, data: dict[str, Any], source: str, *, new_keys: Collection[str] = ()) -> list[str]:
        """Return the `new_keys` of `state` that `data` lacks.

        Raises:
            ValueError: `data` lacks anything else that `state` has, or holds something that `state` has no place for.
        """
        missing = [key for key in self.state if key in new_keys and key not in data]
        wanted = {key: value for key, value in self.state.items() if key not in missing}
        _require_same_keys(wanted, {key: data[key] for key in data if key != layout.HEADER}, source, ())
        return missing

    def select_own_keys(self, data: dict[str, Any]) -> dict[str, Any]:
        """Return the part of another script's checkpoint that `state` has a place for."""
        model_keys = [key for key, value in self.state.items() if isinstance(value, torch.nn.Module)]
        if len(model_keys) == 1 and model_keys[0] not in data and all(map(torch.is_tensor, data.values())):
            return {model_keys[0]: data}  # It is a bare state_dict.
        return {key: value for key, value in data.items() if key in self.state or key == layout.HEADER}

    def restore(self, data: dict[str, Any], *, rank: int = 0, ranks: int = 1) -> None:
        """Load `data` into the keys of `state` that it has. Its tensors must be sharded as `sharded_tensors` says."""
        data = values.from_loadable(data, data.get(layout.HEADER, {}).get("conversions", []))
        header = data.get(layout.HEADER, {})
        modules = _modules(self._objects())
        restorer = _StateRestorer(header, modules, self._initial_values, rank, ranks)
        for key in [key for key in self.state if key in data]:
            self.state[key] = restorer.restore(self.state[key], data[key], (key,))
        modes.restore(self._objects(), header.get("modes", {}))
        if header.get("keeps_gradients"):
            gradients.keep(self._objects())
        if "gradients" in header:
            parameters = models.all_parameters(self._objects())
            gradients.restore(parameters, modules, header["gradients"], header["zero_gradients"])
        if "rng" in header and restorer.rank_was_saved:
            rng.restore_globals(header["rng"])

    def sharded_tensors(self) -> dict[KeyPath, Any]:
        """Return the live `DTensor`s by their paths in the data. A parameter also stands for its optimizer state."""
        if internals.dtensor_module() is None:
            return {}
        objects = self._objects()
        found = dict(objects)
        for path, value in objects:
            if isinstance(value, torch.nn.Module):
                found.update(values.walk(models.state_dict(value), path))
            elif isinstance(value, torch.optim.Optimizer):
                found.update(values.walk(models.optimizer_parameters(value), (*path, "state")))
            elif _is_stateful(value) and not rng.is_generator(value) and not internals.is_supported_loader(value):
                found.update((path + inner[1:], each) for inner, each in values.walk([_state_dict_or_none(value)]))
        found.update(values.walk(models.all_parameters(objects), layout.GRADIENTS))
        return {path: value for path, value in found.items() if values.is_sharded(value)}

    def _objects(self) -> list[tuple[KeyPath, Any]]:
        return list(values.walk(self.state))


class _StateRestorer:
    """Restores each value of `state` in the way that its type needs."""

    def __init__(
        self, header: dict[str, Any], modules: list[torch.nn.Module], initial: InitialValues, rank: int, ranks: int
    ) -> None:
        self._loader_extras = header.get("loaders", {})
        self._ranks, self._saved_ranks = ranks, header.get("ranks", ranks)
        self.rank_was_saved = rank < self._saved_ranks  # A new rank keeps its own seeds, or it would repeat rank 0.
        replaced = set(header.get("replaced", ()))
        self._values = ValueRestorer(
            {path: device for path, kind, device in header.get("conversions", ()) if kind == "device"},
            modules,
            lambda path, live: path not in replaced and initial.is_initial(path, live),
        )

    def restore(self, live: Any, saved: Any, path: KeyPath) -> Any:
        """Return `live` with `saved` loaded into it, or the value that takes its place."""
        if internals.is_supported_loader(live):
            self._restore_loader(live, saved, path)
        elif rng.is_generator(live):
            if self.rank_was_saved:
                rng.restore(live, saved)
        elif isinstance(live, torch.nn.Module):
            models.load_state_dict(live, saved)
        elif isinstance(live, torch.optim.Optimizer):
            live.load_state_dict(saved)
        elif _is_stateful(live):
            live.load_state_dict(self._values.restore(_state_dict_or_none(live), saved, path, in_place=False))
        elif not _holds_stateful(live):
            return self._values.restore(live, saved, path)
        elif isinstance(live, tuple):
            return values.rebuild(live, lambda key, item: self.restore(item, saved[key], (*path, key)))
        else:
            for key, item in values.items(live):
                live[key] = self.restore(item, saved[key], (*path, key))
        return live

    def _restore_loader(self, loader: Any, position: dict[str, Any], path: KeyPath) -> None:
        extras = self._loader_extras.get(path, {})
        saved_workers = extras.get("workers", loader.num_workers)
        if position and (self._saved_ranks, saved_workers) != (self._ranks, loader.num_workers):
            was, now = count(saved_workers, "worker"), loader.num_workers
            if self._saved_ranks != self._ranks:
                was, now = count(self._saved_ranks, "rank"), self._ranks
            notify(f"{describe(path)} starts its epoch afresh: it had {was}, and now has {now}")
            position, extras = {}, extras | {"order": None}
        if position and extras.get("has_reused_workers"):
            notify(
                f"{describe(path)} resumes exactly only if its dataset draws no random numbers: the generators of its "
                "persistent workers are not saved. Give the dataset a state_dict(), or set persistent_workers=False."
            )
        if not loaders.restore(loader, position, extras):
            notify(
                f"{describe(path)} does not resume exactly: its data came in another order when it was replayed, so "
                "the rest of this epoch differs. Give its sampler or dataset a generator as an attribute, or a "
                "state_dict()."
            )


def _track_loaders(objects: list[tuple[KeyPath, Any]]) -> None:
    generators = {describe(path): value for path, value in objects if rng.is_generator(value)}
    for path, value in objects:
        if internals.is_supported_loader(value):
            loaders.track(value, generators)
        elif isinstance(value, torch.utils.data.DataLoader) and not _is_stateful(value):
            raise TypeError(
                f"{describe(path)} is a DataLoader, which cannot save its position in an epoch. "
                "Use torchdata.stateful_dataloader.StatefulDataLoader, which takes the same arguments."
            )


def _is_stateful(value: object) -> bool:
    return (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")) or rng.is_generator(value)


def _holds_stateful(value: object) -> bool:
    if _is_stateful(value) or not values.is_container(value):
        return False
    return any(_is_stateful(item) for _, item in values.walk(value))


def _modules(objects: list[tuple[KeyPath, Any]]) -> list[torch.nn.Module]:
    return [value for _, value in objects if isinstance(value, torch.nn.Module)]


def _state_dict_or_none(value: Any) -> Any:
    """Return the state of an object that is about to be restored. Some objects have none before their first use."""
    try:
        return value.state_dict()
    except Exception as error:
        debug("a %s has no state yet to show where its tensors belong: %r", type(value).__name__, error)
        return None


def _require_same_keys(live: Any, saved: Any, source: str, path: KeyPath) -> None:
    saved_keys = {key for key, _ in values.items(saved)} if values.is_container(saved) else set()
    live_keys = {key for key, _ in values.items(live)}
    extra, missing = sorted(saved_keys - live_keys, key=str), sorted(live_keys - saved_keys, key=str)
    if extra or missing:
        problems = [f"holds {describe((*path, key))}, which this job lacks" for key in extra]
        problems += [f"lacks {describe((*path, key))}" for key in missing]
        advice = "Resume with the keys that were saved, or use another folder."
        if missing and not path:
            advice += f" To go on with what the job has there now, pass new_keys={missing!r} to Checkpoints."
        raise ValueError(f"{source} {', and '.join(problems)}. {advice}")
    for key, value in values.items(live):
        if _holds_stateful(value):
            _require_same_keys(value, saved[key], source, (*path, key))
