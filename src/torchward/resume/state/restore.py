"""Putting captured state back into a job that has run its set-up again.

Objects are changed in place wherever the job has them, because libraries hold references that no walk can see. First
each saved object is matched with the live one in the same place, then what is missing is made, and then all is filled.
No code from the snapshot runs: classes are only looked up, and their instances are made without calling them.
"""

import os
from collections import deque
from dataclasses import replace
from typing import Any

import torch

from torchward.resume.state import loaders, scan
from torchward.resume.state.classify import ALL_KINDS, kind_of, may_be_created
from torchward.resume.state.kind import MISSING, CannotRestore, Materials, SavedObject, Slots, is_scalar
from torchward.resume.state.kinds import objects
from torchward.resume.state.scan import Baseline, BaselineObject, Roots
from torchward.serialization.gc_pause import collector_paused


class StateRestore:
    """One pass over the saved objects.

    Args:
        with_iterators: Whether to move iterators too. That starts workers and runs the script's generators, which
            need their data, so a pass without iterators comes first. Such a pass ignores what it cannot restore.

    Attributes:
        problems: What could not be restored, in words.
        lost: Likewise, for the objects that a snapshot never holds.
    """

    def __init__(
        self, graph: dict[str, Any], tensors: list[torch.Tensor], baseline: Baseline, *, with_iterators: bool
    ) -> None:
        self.problems: list[str] = []
        self.lost: list[str] = []
        self._graph, self._tensors, self._baseline, self._with_iterators = graph, tensors, baseline, with_iterators
        self._saved = [SavedObject(*each) for each in graph["objects"]]
        self._optional = set(graph["optional"])
        self._records = self._follow_paths()
        self._live: dict[int, Any] = {}  # What the job has in the place of each saved object.
        self._targets: dict[int, Any] = {}  # The objects that are filled in place.
        self._claimed: set[int] = set()
        self._values: dict[int, Any] = {}
        self._failures: dict[int, str] = {}
        self._to_fill: deque[int] = deque()
        self._filled: set[int] = set()
        self._places: dict[int, tuple[int, Any]] = {}
        self._to_match: deque[tuple[int, Any, bool]] = deque()
        self._iterators: deque[int] = deque()
        self._types = {objects.type_name(each.type): each.type for each in baseline}

    def run(self, roots: Roots) -> None:
        with torch.no_grad(), collector_paused():
            self._match(roots)
            in_place = {id(each) for each in self._targets.values()}
            for record in self._baseline:
                target = roots.get(record.key, MISSING) if record.parent is None else record.value
                if id(target) not in in_place and target is not MISSING:
                    self._undo_changes(record, target)
            for index in list(self._targets):
                self._value(index)
            self._fill_all()

    def value_of(self, encoded: Any) -> Any:
        """Return the restored value of a slot, or `MISSING`."""
        if type(encoded) is tuple:
            return self._value(encoded[0])
        if type(encoded) is dict:
            return id(self._value(encoded["id of"]))
        if type(encoded) is not list:
            return encoded
        parts = [part if type(part) is str else self._setting(*part) for part in encoded]
        return parts[0] if len(parts) == 1 else "".join(part for part in parts if part is not MISSING)

    def restore_small_arrays(self) -> None:
        """These have not changed, but may hold the time of the first start, as those of Gymnasium's wrappers do."""
        for path, payload in self._graph["small arrays"]:
            record = self._records[path]
            if record and record.kind.name == "Array" and record.kind.payload(record.value, []) != payload:
                self._load_payload(record, payload)

    def changed_data(self) -> list[str]:
        """Return the names of the data that the first run never changed, and that is different here."""
        names = []
        for path, expected in self._graph["checks"]:
            if (record := self._records[path]) is None:
                continue
            if record.slots is None:
                is_same = scan.contents_checksum(record.value) == record.fingerprint
            else:
                is_same = expected is None or record.kind.fingerprint(record.value) == expected
            names += [] if is_same else [scan.describe(record)]
        return names

    def mark_as_changed(self) -> None:
        """Have later snapshots save what this one did, even where it equals what this job's set-up gave it.

        Data that only a resumed set-up has, such as the script's own checkpoint, may differ at the next start.
        """
        checked = {id(self._records[path]) for path, _ in self._graph["checks"]}
        for each in self._baseline:
            each.is_checked = id(each) in checked
        for saved in self._saved:
            if saved.anchor is not None and (record := self._records[saved.anchor]):
                if saved.has_payload and not record.kind.is_opaque:
                    record.fingerprint = MISSING
                for key in saved.slots.keys() & (record.slots or {}).keys():
                    record.slots[key] = MISSING  # type: ignore[index]

    def _follow_paths(self) -> list[BaselineObject | None]:
        records: list[BaselineObject | None] = []
        for parent, key in self._graph["paths"]:
            holder = None if parent is None else records[parent]
            found = self._baseline.roots.get(key) if parent is None else ((holder and holder.slots) or {}).get(key)
            records.append(found if isinstance(found, BaselineObject) else None)
        return records

    def _setting(self, path: int | None, key: Any) -> Any:
        if path is None:
            return os.environ.get(key, MISSING)
        record = self._records[path]
        value = ((record and record.slots) or {}).get(key, MISSING)
        return value if is_scalar(value) else MISSING

    # Matching

    def _match(self, roots: Roots) -> None:
        root_indices = set(self._graph["roots"].values())
        for key, index in self._graph["roots"].items():
            if key in roots:
                self._take(index, roots[key])
            elif self._saved[index].slots and self._with_iterators and key[0] == "frame":
                self.problems.append(f"the function {key[-1]} is no longer on the way to the loop")
        for index, saved in enumerate(self._saved):
            record = None if saved.anchor is None or index in root_indices else self._records[saved.anchor]
            is_changed = saved.slots or saved.has_payload
            if record is not None and not (is_changed and objects.type_name(record.type) != saved.type_name):
                self._take(index, record.value)
        self._match_waiting()
        while self._iterators:
            index = self._iterators.popleft()
            try:
                self._seek(index)
            except Exception as error:
                self._failures[index] = _reason(error)
            self._queue_slots(index, is_fixed=True)
            self._match_waiting()

    def _take(self, index: int, live: Any) -> None:
        self._live[index] = self._targets[index] = live
        self._claimed.add(id(live))
        if not ALL_KINDS[self._saved[index].kind].is_iterator:
            self._queue_slots(index, is_fixed=False)

    def _queue_slots(self, index: int, *, is_fixed: bool) -> None:
        saved, live = self._saved[index], self._live.get(index, MISSING)
        kind = ALL_KINDS[saved.kind]
        if references := {key: each[0] for key, each in saved.slots.items() if type(each) is tuple}:
            slots = {} if live is MISSING else kind.slots(live)
            for key, child in references.items():
                self._places.setdefault(child, (index, key))
                self._to_match.append((child, slots.get(key, MISSING), is_fixed and kind.is_fixed(key)))

    def _match_waiting(self) -> None:
        while self._to_match:
            index, live, is_fixed = self._to_match.popleft()
            saved = self._saved[index]
            kind, is_first_visit = ALL_KINDS[saved.kind], index not in self._live
            if live is not MISSING and not _is_same_type(live, saved):
                live = MISSING
            if index in self._targets or saved.anchor is not None:
                continue
            if not is_first_visit and (live is MISSING or not (is_fixed or self._live[index] is MISSING)):
                continue
            if not is_first_visit and self._live[index] is live and kind.is_iterator:
                continue
            self._live[index] = MISSING if kind.is_iterator and id(live) in self._claimed else live
            if kind.is_mutable and self._is_free(live, saved, is_fixed) and kind.can_reuse(live, saved, is_fixed):
                self._targets[index] = live
            if index in self._targets or kind.is_iterator:
                self._claimed.add(id(live))
            if kind.is_iterator:
                self._iterators.append(index)
            else:
                self._queue_slots(index, is_fixed=is_fixed)

    def _is_free(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        """An object of the set-up must not be overwritten with another's state: `best = model` may be a copy by now."""
        if live is MISSING or (id(live) in self._claimed and saved.kind != "External"):
            return False
        if ALL_KINDS[saved.kind].is_iterator or ALL_KINDS[saved.kind].is_opaque or saved.kind == "External":
            return True
        record = self._baseline.find(live)
        return (record.is_private and is_fixed) if record else id(live) not in self._baseline.pinned

    def _seek(self, index: int) -> None:
        saved, live = self._saved[index], self._live[index]
        if not self._with_iterators:
            return
        if saved.kind == "LoaderIterator":
            epoch = loaders.epoch_of(live)
            self._to_match.append((saved.slots["loader"][0], epoch.loader if epoch else MISSING, False))
            self._match_waiting()
            loader = self._complete(self.value_of(saved.slots["loader"]), saved.slots["loader"][0], only_if_new=True)
            self._live[index] = self._targets[index] = loaders.rewind(live if epoch else None, loader, saved.payload)
            self._claimed.add(id(self._live[index]))
        elif live is not MISSING:
            ALL_KINDS[saved.kind].seek(live, saved)

    # Making and filling

    def _value(self, index: int) -> Any:
        if index not in self._values:
            saved, live = self._saved[index], self._live.get(index, MISSING)
            kind = ALL_KINDS[saved.kind]
            self._values[index] = MISSING  # In case an immutable object leads back to itself.
            try:
                if index in self._targets:
                    self._values[index] = self._targets[index]
                elif kind.is_iterator and not self._with_iterators:
                    self._values[index] = live
                elif saved.anchor is not None:
                    raise CannotRestore("the set-up no longer makes it")
                elif saved.kind in ("Instance", "Tuple") and not may_be_created(self._find_type(saved.type_name)):
                    raise CannotRestore("a snapshot may not create an object of its class")
                else:
                    self._values[index] = kind.create(self._materials(index))
            except Exception as error:
                self._failures.setdefault(index, _reason(error))
            self._to_fill.append(index)
        return self._values[index]

    def _materials(self, index: int) -> Materials:
        saved = self._saved[index]

        def slots() -> Slots:
            restored = {key: self.value_of(each) for key, each in saved.slots.items()}
            for key, each in saved.slots.items():
                if type(each) is tuple and each[0] in self._failures:
                    self._optional.update([index] if each[0] in self._optional else [])
                    raise CannotRestore(self._failures[each[0]])
                if type(each) is tuple and (saved.kind == "Value" or ALL_KINDS[saved.kind].is_iterator):
                    self._complete(restored[key], each[0], only_if_new=saved.kind == "Value")
            return restored

        return Materials(saved, self._live.get(index, MISSING), slots, self._find_type, self._tensors)

    def _find_type(self, name: tuple[str, str]) -> type:
        found: type | None = objects.find_by_name(name)
        if not isinstance(found, type):
            live = (each if isinstance(each, type) else type(each) for each in self._live.values())
            found = self._types.get(name) or next((each for each in live if objects.type_name(each) == name), None)
        if found is None:
            raise CannotRestore(f"its class, {'.'.join(name)}, has not been imported")
        self._types[name] = found
        return found

    def _complete(self, value: Any, index: int, *, only_if_new: bool = False) -> Any:
        """Fill an object and all that it leads to now, because it is about to be hashed, read or iterated."""
        waiting, seen = [index], {index}
        while waiting:
            each = waiting.pop()
            if (only_if_new and each in self._targets) or ALL_KINDS[self._saved[each].kind].is_iterator:
                continue
            self._value(each)
            if each not in self._filled:
                self._fill(each)
                children = {slot[0] for slot in self._saved[each].slots.values() if type(slot) is tuple} - seen
                seen |= children
                waiting += children
        return value

    def _fill_all(self) -> None:
        """Loaders come last: their workers get indices from samplers that must be complete by then."""
        last = []
        while self._to_fill:
            if self._saved[index := self._to_fill.popleft()].kind == "LoaderIterator":
                last.append(index)
                for each in self._saved[index].slots.values():
                    self.value_of(each)
            else:
                self._fill(index)
        for index in last:
            self._fill(index)

    def _fill(self, index: int) -> None:
        saved, value = self._saved[index], self._values[index]
        kind = ALL_KINDS[saved.kind]
        is_done = index in self._filled
        self._filled.add(index)
        if is_done or value is MISSING or not kind.is_mutable or (kind.is_iterator and not self._with_iterators):
            return
        if kind.is_iterator and index not in self._targets:
            return
        try:
            if index in self._failures:
                raise CannotRestore(self._failures[index])
            now = kind.slots(value) if index in self._targets else {}
            slots = self._slots_to_restore(index, now)
            if slots is not None and (saved.kind == "LoaderIterator" or not objects.same_slots(now, slots)):
                kind.fill(value, slots)
            record = None if saved.anchor is None else self._records[saved.anchor]
            if saved.has_payload:
                kind.load(value, self._materials(index))
            elif record is not None:
                self._undo_draws(record)
        except Exception as error:
            self._report(index, _reason(error))

    def _slots_to_restore(self, index: int, now: Slots) -> Slots | None:
        saved = self._saved[index]
        record = None if saved.anchor is None else self._records[saved.anchor]
        if not saved.is_whole and record is not None and record.slots is None:
            return None
        slots = _initial_slots(record) if record and not saved.is_whole else {}
        slots = {key: each for key, each in slots.items() if key not in saved.removed}
        for key, encoded in saved.slots.items():
            slots[key] = self._slot_value(index, key, encoded, now)
        if saved.order is not None:
            slots = {key: slots[key] for key in saved.order if key in slots} | slots
        if saved.kind in ("Variables", "Generator"):  # Changed code may have more variables.
            slots = {key: each for key, each in now.items() if type(key) is str and key not in saved.removed} | slots
        return {key: each for key, each in slots.items() if each is not MISSING}

    def _slot_value(self, index: int, key: Any, encoded: Any, now: Slots) -> Any:
        value = self.value_of(encoded)
        child = encoded[0] if type(encoded) is tuple else None
        if child is not None and (key == "grad" or (type(key) is int and _hashes_items(self._values[index], key))):
            self._complete(value, child, only_if_new=True)
        if value is not MISSING:
            return value
        if child in self._failures and self._with_iterators:
            if child in self._optional:
                return None  # If the script does read it after all, that fails rather than misleads.
            self._report(child, self._failures[child])
        return now.get(key, None if type(key) is int else MISSING)

    def _undo_changes(self, record: BaselineObject, target: Any) -> None:
        """Catching up may have changed an object that, in the first run, was as the set-up left it."""
        if record.slots is not None and record.kind.is_mutable and not (record.kind.is_iterator or record.is_private):
            now, slots = record.kind.slots(target), _initial_slots(record)
            if record.kind.name == "Variables":
                slots = now | slots
            if not objects.same_slots(now, slots):
                record.kind.fill(target, slots)
            self._undo_draws(record)

    def _undo_draws(self, record: BaselineObject) -> None:
        if record.kind.name == "RandomGenerator":
            self._load_payload(record, record.fingerprint)

    def _load_payload(self, record: BaselineObject, payload: Any) -> None:
        saved = SavedObject(record.kind.name, ("", ""), None, {}, payload=payload)
        record.kind.load(record.value, replace(self._materials(0), saved=saved))

    def _report(self, index: int, reason: str) -> None:
        if index not in self._optional:
            is_opaque = ALL_KINDS[self._saved[index].kind].is_opaque
            (self.lost if is_opaque else self.problems).append(f"{self._describe(index)}: {reason}")

    def _describe(self, index: int) -> str:
        parts, seen = [], set()
        while self._saved[index].anchor is None and index in self._places and index not in seen:
            seen.add(index)
            index, key = self._places[index]
            parts.append(f".{key}" if type(key) is str else f"[{key[0] if type(key) is tuple else key!r}]")
        anchor = self._saved[index].anchor
        record = None if anchor is None else self._records[anchor]
        if anchor is not None and record is None:
            return f"{self._graph['paths'][anchor][1]}"
        return ((scan.describe(record) if record else "") + "".join(reversed(parts))).strip(".")


def _initial_slots(record: BaselineObject) -> Slots:
    slots = record.slots or {}
    return {key: each.value if isinstance(each, BaselineObject) else each for key, each in slots.items()}


def _is_same_type(live: Any, saved: SavedObject) -> bool:
    names = {
        (module, name.replace("str_ascii_", "str_"))
        for module, name in (objects.type_name(type(live)), saved.type_name)
    }
    if len(names) > 1 or is_scalar(live):  # Python 3.11 gave strings a second type of iterator.
        return False
    return saved.kind in ("Packed", "InputFile", "External") or kind_of(live).name == saved.kind


def _hashes_items(container: Any, key: int) -> bool:
    return isinstance(container, set) or (isinstance(container, dict) and key % 2 == 0)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, CannotRestore) else f"{type(error).__name__}: {error}"
