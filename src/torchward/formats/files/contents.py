"""Work out what a file holds, and at which step it was saved, from the keys that are seen while it is verified."""

import re
from collections.abc import Iterable
from typing import Any

from torchward.formats.pickle.objects import Node, is_array
from torchward.formats.result import Holds

_STEP_KEYS = (
    *("global_step", "global_steps", "step", "current_step", "train_step"),
    *("iter_num", "iteration", "iter", "itr", "num_updates", "num_timesteps"),
)
_EPOCH_KEYS = ("epoch", "current_epoch")
# Nested dicts whose step is that of the whole checkpoint. An optimizer's or a configuration's `step` is not.
_PROGRESS_DICTS = frozenset({"torchward", "meta", "metadata", "progress", "trainer", "trainer_state", "train_state"})
_WEIGHT_NAME = re.compile(r"(^|[./])(weights?|bias(es)?|kernel|params|running_mean|lora_\w+|coefs?_?)([._/]|$)")
_MODEL_KEYS = re.compile(r"(model|net|network|module)(_state)?(_dict)?|state_dict|params|weights")
_OPTIMIZER_KEYS = re.compile(r"opt(im|imizer)?s?(_states?)?(_dict)?")
# The top-level keys of the state of an optimizer, a scheduler and a GradScaler.
_OPTIMIZER_STATE_KEYS = frozenset({"param_groups", "_last_lr", "_growth_tracker"})


class Inventory:
    """What has been seen of one file's contents so far."""

    def __init__(self) -> None:
        self.has_weights = False
        self.has_optimizer = False
        self.is_complete = False
        self._has_keys = False
        self._has_arrays = False
        self._has_model_key = False
        self._is_optimizer_state = False
        self._numbers: dict[str, int] = {}

    def add_pairs(self, pairs: list[Any], parent: str | None) -> None:
        """Take in the keys and values of a pickled dict. This is an `on_pairs` callback for `read_pickle`."""
        for key, value in zip(pairs[::2], pairs[1::2], strict=True):
            if not isinstance(key, str):
                continue
            self._has_keys = True
            if type(value) is int:
                if parent is None or parent in _PROGRESS_DICTS:
                    self.add_number(key, value)
            elif is_array(value):
                self.add_array_names([key])
            else:
                self.has_optimizer |= key == "param_groups"
                self.has_weights |= key == "_sklearn_version"
                if parent is None:
                    self._is_optimizer_state |= key in _OPTIMIZER_STATE_KEYS
                    self._has_model_key |= isinstance(value, Node) and bool(_MODEL_KEYS.fullmatch(key))
                    self.has_optimizer |= isinstance(value, Node) and bool(_OPTIMIZER_KEYS.fullmatch(key))

    def add_array_names(self, names: Iterable[str]) -> None:
        self._has_keys = self._has_arrays = True
        self.has_weights = self.has_weights or any(map(_WEIGHT_NAME.search, names))

    def add_number(self, key: str, value: object) -> None:
        """Remember `value` if `key` names a step or an epoch."""
        if (key in _STEP_KEYS or key in _EPOCH_KEYS) and type(value) is int and 0 <= value < 1 << 63:
            self._numbers[key] = value

    @property
    def holds(self) -> Holds | None:
        if self.has_weights or (self._has_model_key and self._has_arrays):
            return "model+optimizer" if self.has_optimizer else "model"
        if self._is_optimizer_state:
            return "optimizer"
        return "data" if self.is_complete and not self._has_keys else None

    @property
    def step(self) -> int | None:
        return next((self._numbers[key] for key in _STEP_KEYS if key in self._numbers), None)

    @property
    def epoch(self) -> int | None:
        return next((self._numbers[key] for key in _EPOCH_KEYS if key in self._numbers), None)
