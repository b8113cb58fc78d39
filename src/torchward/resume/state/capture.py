"""Turning what a loop has changed into data. Whatever is as it was when the loop began is only referred to."""

import os
import re
import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from torchward.checkpoint.state import values
from torchward.record.masking.names import is_secret, kind_of_name
from torchward.resume import frames, internals
from torchward.resume.loops import sources
from torchward.resume.state import liveness, packing, scan
from torchward.resume.state.classify import ALL_KINDS
from torchward.resume.state.kind import MISSING, SavedObject, is_scalar, same_scalar
from torchward.resume.state.kinds import objects
from torchward.resume.state.scan import Baseline, BaselineObject, Roots, Visit
from torchward.serialization.gc_pause import collector_paused

_SHORTEST_SECRET = 6
_SMALL_ARRAY = 256
_MAY_FAIL_TO_RESTORE = ("Generator", "Function", "Named", "Singleton", "UserClass", "Memory")
_UNCHANGED_SHARE_OF_WEIGHTS = 0.1  # A model's unchanged tensors are saved too if they add no more than this.


@dataclass
class CapturedObjects:
    """A job's state as data. The tensors are still the live ones.

    In a slot, `(index,)` refers to an object, and `{"id of": index}` is its id. A list is a string or a float that
    comes from the job's settings.

    Attributes:
        graph: Built-in values only. `objects` are `SavedObject`s as tuples. `paths` lead to the objects that existed
            when the loop began, each as its parent's index and a key. `checks` are the checksums of unchanged data.
            A resume goes on without the `optional` objects if it has to.
        weights: The changed part of each model's `state_dict`, for people to read with plain torch.
        watched: The models, optimizers and loose parameters that the replay compares, by name.
        unsaved: What has changed and cannot be saved, in words.
        unchecked: What cannot be saved, and does not show whether it changes.
        left_out: The user's stores that a resumed job goes on without, such as a list of threads or of plotted images.
    """

    graph: dict[str, Any]
    tensors: list[torch.Tensor] = field(default_factory=list)
    weights: dict[str, dict[str, torch.Tensor]] = field(default_factory=dict)
    watched: list[tuple[str, Any, list[str] | None]] = field(default_factory=list)
    unsaved: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)


def capture(roots: Roots, baseline: Baseline) -> CapturedObjects:
    with torch.no_grad(), collector_paused():
        return _Capture(roots, baseline).result


class _Capture:
    def __init__(self, roots: Roots, baseline: Baseline) -> None:
        self._baseline = baseline
        self._visits: dict[int, Visit] = {}
        self._anchors: dict[int, BaselineObject | None] = {}
        self._unchanged_containers: set[int] = set()
        self._packed: dict[int, int] = {}
        self._stored: set[int] = set()
        self._indices: dict[int, int] = {}
        self._objects: list[Any] = []
        self._path_indices: dict[int, int] = {}
        self._paths: list[tuple[int | None, Any]] = []
        self._checks: list[tuple[int, Any]] = []
        self._small_arrays: list[tuple[int, Any]] = []
        self._optional: list[int] = []
        self._frames = sources.users_frames(sys._getframe())
        self._secrets = self._find_secrets()
        self._secret_pattern = re.compile(f"({'|'.join(map(re.escape, self._secrets)) or '(?!)'})")
        self.result = CapturedObjects({"paths": self._paths, "checks": self._checks, "optional": self._optional})
        scan.walk(roots, self._visits, self._is_leaf)
        self._read_again = self._find_iterators_read_again()
        for visit in self._visits.values():
            self._save(visit)
        self._add_models()
        self._share_storages_with_weights()
        self.result.graph |= {
            "roots": {key: self._index(self._visits[id(root)]) for key, root in roots.items()},
            "small arrays": self._small_arrays,
            "watched": [(name, self._encode(each), parts) for name, each, parts in self.result.watched],
            "objects": [tuple(vars(each).values()) for each in self._objects],
        }

    def _is_leaf(self, visit: Visit) -> bool:
        value, before = visit.value, self._baseline.find(visit.value)
        if before and before.slots is None and scan.contents_checksum(value) == before.fingerprint:
            self._unchanged_containers.add(id(value))
            return True
        if visit.parent is None or not scan.is_long(value) or type(value) is tuple:
            return False
        items = value.values() if type(value) is dict else value
        if any(id(each) in self._visits for each in items if type(each) in (list, dict, set)):
            return False  # A variable holds one of the items, and has to go on holding that same one.
        if type(value) is dict and ((before and before.slots is not None) or any(key in self._visits for key in value)):
            return False  # It may be the job's settings, or have ids as its keys.
        if (packed := packing.pack(value, self._is_held_elsewhere)) is None:
            return False
        visit.kind, visit.slots = ALL_KINDS["Packed"], packed[1]
        self._packed[id(value)] = len(self.result.tensors)
        self.result.tensors.append(torch.frombuffer(bytearray(packed[0]), dtype=torch.uint8))
        return True

    def _is_held_elsewhere(self, value: Any) -> bool:
        return id(value) in self._visits or self._baseline.find(value) is not None

    def _anchor(self, visit: Visit) -> BaselineObject | None:
        """Return the baseline's record of an object, or None if the object is new."""
        if (number := id(visit.value)) not in self._anchors:
            before = self._baseline.find(visit.value) if visit.parent else self._baseline.roots.get(visit.key)
            if visit.kind.is_iterator or not (before and self._is_known(visit, before)):
                before = None
            self._anchors[number] = before
            if before and not visit.kind.is_mutable and number not in self._unchanged_containers:
                is_same = before.slots is not None and before.fingerprint == scan.fingerprint(visit)
                if not is_same or before.slots.keys() != visit.slots.keys() or self._changed_keys(visit, before):  # type: ignore[union-attr]
                    self._anchors[number] = None
        return self._anchors[number]

    def _is_known(self, visit: Visit, before: BaselineObject) -> bool:
        """A list or a dict has no weak reference, and a new one may have a dead one's id. So look for more signs."""
        if before.reference or visit.parent is None or not visit.kind.is_mutable:
            return True
        holder = self._baseline.find(visit.parent.value) or self._baseline.roots.get(visit.parent.key)
        if id(visit.value) in self._unchanged_containers or (holder and holder.had(visit.key, before)):
            return True
        now = {key: each if is_scalar(each) else self._baseline.find(each) or self for key, each in visit.slots.items()}
        kept = (before.had(key, each) for key, each in now.items())
        return bool(visit.slots) and len(visit.slots) == len(before.slots or ()) and all(kept)

    def _changed_keys(self, visit: Visit, before: BaselineObject) -> list[Any]:
        earlier, changed = before.slots or {}, []
        for key, value in visit.slots.items():
            if not is_scalar(value):
                anchor = self._anchor(self._visits[id(value)])
                is_same = anchor is not None and anchor is earlier.get(key)
            else:
                is_same = same_scalar(earlier.get(key, MISSING), value)
                is_same = is_same and (type(value) is str or not self._baseline.is_late)
            if not is_same:
                changed.append(key)
        return changed

    def _save(self, visit: Visit) -> None:
        before, kind = self._anchor(visit), visit.kind
        if kind.name == "External":
            self._note_if_left_out(visit, before)
        if before is not None and (id(visit.value) in self._unchanged_containers):
            self._checks.append((self._path(before), None))
        elif before is None or before.slots is None or kind.name == "Packed":
            saved = self._objects[self._index(visit)]
            saved.is_whole = True
            saved.slots = {key: self._encode(each, key) for key, each in visit.slots.items()}
            self._add_payload(visit, saved, before)
        elif kind.is_mutable:
            self._save_changes(visit, before, before.slots)

    def _note_if_left_out(self, visit: Visit, before: BaselineObject | None) -> None:
        """Look only at the user's own variables and lists. A framework's objects hold many such things."""
        held = visit
        while before is None and held.parent is not None and type(held.parent.value) in (list, tuple, deque):
            held = held.parent
        owner = held.parent
        if owner is None or (owner.parent and not sources.is_users_module(objects.type_name(type(owner.value))[0])):
            return
        if before is not None and before.fingerprint != scan.fingerprint(visit):
            words = _in_words(visit)
        elif held is not visit and self._anchor(held):
            words = f"each {type(visit.value).__name__} in {scan.describe(held)}"
        else:
            return
        self.result.left_out += [words] * (words not in self.result.left_out)

    def _save_changes(self, visit: Visit, before: BaselineObject, earlier: dict[Any, Any]) -> None:
        changed = self._changed_keys(visit, before)
        fingerprint = None if before.fingerprint is MISSING and visit.kind.is_data else scan.fingerprint(visit)
        has_other_keys = list(earlier) != list(visit.slots)
        if changed or has_other_keys:
            saved = self._objects[self._index(visit)]
            saved.slots = {key: self._encode(visit.slots[key], key) for key in changed}
            saved.removed = tuple(key for key in earlier if key not in visit.slots)
            if has_other_keys and isinstance(visit.value, dict) and visit.parent:
                saved.order = list(visit.slots)
        # Within one buffer's length, a generator's file shows no change.
        is_read = visit.kind.name == "IteratedFile" and visit.is_private
        if is_read or fingerprint != before.fingerprint or (self._baseline.is_late and visit.kind.is_data):
            self._add_payload(visit, self._objects[self._index(visit)], before)
            if visit.kind.is_data:
                before.fingerprint = MISSING  # It is saved from now on, without being read twice.
        elif visit.kind.name == "Array" and visit.value.dtype.kind == "f" and visit.value.size <= _SMALL_ARRAY:
            self._small_arrays.append((self._path(before), visit.kind.payload(visit.value, [])))
        elif visit.kind.is_data and before.is_checked:
            self._checks.append((self._path(before), fingerprint))
        elif (visit.kind.is_opaque and fingerprint is None) or visit.kind.hides_state(visit.value):
            self.result.unchecked.append(_in_words(visit))

    def _add_payload(self, visit: Visit, saved: SavedObject, before: BaselineObject | None) -> None:
        saved.has_payload, saved.payload = True, visit.kind.payload(visit.value, self.result.tensors)
        if id(visit.value) in self._packed:
            saved.payload = saved.payload, self._packed[id(visit.value)]
        self._stored.add(id(visit.value))
        if (visit.kind.is_opaque or visit.kind.name in _MAY_FAIL_TO_RESTORE) and self._is_dead(visit):
            self._optional.append(self._index(visit))
        elif visit.kind.name == "IteratedFile" and id(visit.value) in self._read_again:
            saved.kind = "External"
        elif visit.kind.is_opaque and saved.payload and (before or visit.is_private or self._is_lasting(visit)):
            saved.payload = "changed"  # No object of a resumed job can stand in for it.
            self.result.unsaved.append(_in_words(visit))

    def _is_lasting(self, visit: Visit) -> bool:
        """Whether a new object has been put into one of the set-up's, so that catching up will not make it again."""
        while visit.parent is not None and not (holder := self._anchor(visit.parent)):
            visit = visit.parent
        return visit.parent is not None and bool(visit.parent.parent or (holder and visit.key in (holder.slots or ())))

    def _is_dead(self, visit: Visit) -> bool:
        """Whether a new object is held by a variable that the script will assign before it reads it."""
        while visit.parent is not None and visit.parent.parent is not None and not self._anchor(visit):
            visit = visit.parent
        if visit.parent is None or self._anchor(visit):
            return False
        variables = visit.parent.value
        frame = next(
            (each for each in self._frames if variables is (each if frames.is_function(each) else each.f_globals)), None
        )
        return frame is not None and not liveness.may_be_read(frame, visit.key)

    def _find_iterators_read_again(self) -> set[int]:
        """Return the ids of what a resumed job moves by reading as many items as the first run did."""
        waiting = [each for each in self._visits.values() if each.kind.name in ("Loop", "LoaderIterator")]
        found: set[int] = set()
        while waiting:
            visit = waiting.pop()
            for each in (self._visits.get(id(each)) for key, each in visit.slots.items() if key != "loader"):
                if (
                    each
                    and id(each.value) not in found
                    and (each.kind.is_iterator or each.is_private or each.kind.is_opaque)
                ):
                    found.add(id(each.value))
                    waiting.append(each)
        return found

    def _index(self, visit: Visit) -> int:
        if id(visit.value) not in self._indices:
            before = self._anchor(visit)
            self._indices[id(visit.value)] = len(self._objects)
            path, name = self._path(before) if before else None, objects.type_name(type(visit.value))
            self._objects.append(SavedObject(visit.kind.name, name, path, {}, is_whole=False, has_payload=False))
        return self._indices[id(visit.value)]

    def _path(self, record: BaselineObject) -> int:
        chain, each = [], record
        while id(each) not in self._path_indices:
            chain.append(each)
            if each.parent is None:
                break
            each = each.parent
        for each in reversed(chain):
            self._path_indices[id(each)] = len(self._paths)
            self._paths.append((self._path_indices[id(each.parent)] if each.parent else None, each.key))
        return self._path_indices[id(record)]

    def _encode(self, value: Any, key: Any = None) -> Any:
        if not is_scalar(value):
            return (self._index(self._visits[id(value)]),)
        if id(value) in self._baseline.shared and (type(value) is str or type(key) is not int):
            record, key, _ = self._baseline.shared[id(value)]
            return [(self._path(record), key)]
        if objects.may_be_address(value) and value in self._visits:
            return {"id of": self._index(self._visits[value])}
        if type(value) is str and len(parts := self._secret_pattern.split(value)) > 1:
            return [self._refer_to_secret(part) if index % 2 else part for index, part in enumerate(parts)]
        return value

    def _find_secrets(self) -> dict[str, tuple[BaselineObject | None, Any]]:
        places = [(None, name, value) for name, value in os.environ.items()]
        return {
            value: (record, key)
            for record, key, value in [*self._baseline.shared.values(), *places]
            if type(value) is str and len(value) >= _SHORTEST_SECRET and type(key) is not int
            if is_secret(kind_of_name(str(key[0] if type(key) is tuple else key)), value)
        }

    def _refer_to_secret(self, secret: str) -> tuple[int | None, Any]:
        record, key = self._secrets[secret]
        return self._path(record) if record else None, key

    def _add_models(self) -> None:
        found = [visit for visit in self._visits.values() if visit.kind.name != "External"]
        modules = [visit for visit in found if isinstance(visit.value, torch.nn.Module)]
        inner = {id(each) for visit in modules for each in visit.value.children()}
        owned: set[int] = set()
        for visit in (visit for visit in modules if id(visit.value) not in inner):
            model = visit.value
            tensors = dict(model.named_parameters()) | dict(model.named_buffers())
            owned.update(map(id, tensors.values()))
            if names := [name for name, each in tensors.items() if each.requires_grad or self._is_stored(each)]:
                self.result.watched.append((scan.describe(visit), model, names))
                places = visit, self._visits.get(id(internals.unwrapped(model)), visit)
                self._add_weights(min(map(scan.describe, places), key=len), internals.unwrapped(model))
        for visit in found:
            is_loose = visit.kind.name == "Tensor" and "grad" in visit.slots and id(visit.value) not in owned
            if isinstance(visit.value, torch.optim.Optimizer) or (is_loose and self._anchor(visit)):
                self.result.watched.append((scan.describe(visit), visit.value, None))

    def _is_stored(self, tensor: torch.Tensor) -> bool:
        visit = self._visits.get(id(tensor))
        return visit is not None and id(visit.slots.get("", tensor)) in self._stored

    def _add_weights(self, name: str, model: torch.nn.Module) -> None:
        """The tensors share their storages with those of the graph, so they take no more room."""
        state = {key: each for key, each in model.state_dict(keep_vars=True).items() if id(each) in self._visits}
        state = {key: each for key, each in state.items() if self._is_weight(each)}
        changed = {key: each for key, each in state.items() if each.requires_grad or self._is_stored(each)}
        size, whole = (sum(each.nbytes for each in part.values()) for part in (changed, state))
        chosen = state if whole <= size * (1 + _UNCHANGED_SHARE_OF_WEIGHTS) else changed
        if chosen:
            self.result.weights[name] = {
                key: each.detach() if values.is_sharded(each) else each.detach().as_subclass(torch.Tensor)
                for key, each in chosen.items()
            }

    def _is_weight(self, tensor: torch.Tensor) -> bool:
        return self._visits[id(tensor)].kind.name == "Tensor" or values.is_sharded(tensor)

    def _share_storages_with_weights(self) -> None:
        """`torch.save` refuses tensors that view the same memory as different types."""
        weights = [each for state in self.result.weights.values() for each in state.values()]
        by_address = {each.untyped_storage().data_ptr(): each for each in weights if not values.is_sharded(each)}
        for index, tensor in enumerate(self.result.tensors):
            if tensor.dtype is torch.uint8 and (weight := by_address.get(tensor.data_ptr())) is not None:
                is_same = weight.untyped_storage() is tensor.untyped_storage()
                self.result.tensors[index] = weight if is_same else tensor.clone()


def _in_words(visit: Visit) -> str:
    return f"{scan.describe(visit)} (a {'.'.join(objects.type_name(type(visit.value))).removeprefix('builtins.')})"
