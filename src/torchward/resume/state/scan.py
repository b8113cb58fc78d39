"""Walking everything that a job's variables lead to, and remembering it as it was when the loop began."""

import pickle
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from torchward.findings.debug import debug
from torchward.resume.state import pickling
from torchward.resume.state.classify import ALL_KINDS, kind_of
from torchward.resume.state.kind import MISSING, ObjectKind, Slots, is_scalar, same_scalar
from torchward.resume.state.kinds import tensors
from torchward.serialization.gc_pause import collector_paused

Roots = dict[tuple[Any, ...], Any]
"""Keys are `("frame", depth, function)`, `("module", file, name)`, `("loop", depth)`, or a name in `_ROOT_KINDS`."""

_ROOT_KINDS = {"loop": "Loop", "environment": "Environment", "libraries": "Libraries"}
_LONG_CONTAINER = 256
_SHORTEST_SHARED_STRING = 8


class Visit:
    """An object, and the first way that a walk found to it."""

    __slots__ = ("is_private", "key", "kind", "parent", "slots", "value")

    def __init__(self, value: Any, kind: ObjectKind, parent: "Visit | None", key: Any) -> None:
        self.value, self.kind, self.parent, self.key = value, kind, parent, key
        self.slots: Slots = {}
        self.is_private: bool = parent is not None and (parent.is_private or parent.kind.is_iterator)


def walk(roots: Roots, visits: dict[int, Visit], is_leaf: Callable[[Visit], bool]) -> None:
    """Add each object to `visits` by its id, nearest first. Long containers come late, and iterators last.

    If `is_leaf` returns True, the walk follows only the slots that it has given the visit itself.
    """
    queues: tuple[deque[Visit], ...] = (deque(), deque(), deque())
    for key, root in roots.items():
        visits[id(root)] = Visit(root, ALL_KINDS[_ROOT_KINDS.get(key[0], "Variables")], None, key)
        queues[0].append(visits[id(root)])
    while queue := queues[0] or queues[1] or queues[2]:
        visit = queue.popleft()
        try:
            visit.slots = visit.slots if is_leaf(visit) else visit.kind.slots(visit.value)
        except Exception as error:
            debug("cannot look into %s: %r", describe(visit), error)
            visit.kind = ALL_KINDS["Opaque"]
        for key, value in visit.slots.items():
            if id(value) not in visits and not is_scalar(value):
                child = visits[id(value)] = Visit(value, kind_of(value), visit, key)
                queues[2 if child.kind.is_iterator else is_long(value)].append(child)


def is_long(value: Any) -> bool:
    return type(value) in (list, dict, set, deque, tuple) and len(value) >= _LONG_CONTAINER


def describe(place: Any) -> str:
    """Return the way to a `Visit` or a `BaselineObject` as the user would write it, such as `trainer.nets[0]`."""
    parts = []
    while place.parent is not None:
        key, parent = place.key, place.parent
        if parent.kind.name not in ("Tensor", "Loop", "Cell") or key == "grad":
            is_hidden = key in ("_modules", "_parameters", "_buffers")
            is_member = parent.key in ("_modules", "_parameters", "_buffers") and type(key) is tuple
            name = key[0] if type(key) is tuple else key
            parts.append("" if is_hidden else f".{name}" if type(key) is str or is_member else f"[{name!r}]")
        place = parent
    text = "".join(reversed(parts))
    return f"the loop's iterator{text}" if place.key[0] == "loop" else text.removeprefix(".")


def contents_checksum(container: Any, members: dict[int, Any] | None = None) -> int | None:
    """Return one checksum for a long container of plain data, such as a data set, or None for any other.

    Pickle walks it many times faster than Python could. The objects inside are added by id to `members`.
    """

    def reduce(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and not value.requires_grad and type(value) is torch.Tensor:
            return int, (tensors.checksum(value), *value.shape)
        kind = kind_of(value)
        if isinstance(value, torch.Tensor | torch.nn.Module) or kind.is_iterator or kind.name == "MappedArray":
            raise pickle.PicklingError
        return (int, ()) if kind.name in ("External", "ArrayView") and _is_on_disk(value) else NotImplemented

    pickler = pickling.ChecksumPickler(reduce)
    checksum = pickler.checksum(container)
    if checksum is not None and members is not None:
        members.update(pickler.memo.copy())
    return checksum


def _is_on_disk(value: Any) -> bool:
    return kind_of(value).name == "External" or tensors.is_mapped_file(value.base)


class BaselineObject:
    """An object as it was when the loop began. `slots` is None for a long container, which has only a checksum."""

    __slots__ = (
        "fingerprint",
        "is_checked",
        "is_private",
        "key",
        "kind",
        "parent",
        "reference",
        "slots",
        "type",
        "value",
    )

    def __init__(self, visit: Visit, parent: "BaselineObject | None") -> None:
        self.kind, self.key, self.parent, self.is_private = visit.kind, visit.key, parent, visit.is_private
        self.type = type(visit.value)
        self.is_checked = not visit.is_private  # Whether a resumed job's set-up has to give the same data.
        self.slots: Slots | None = {}
        self.fingerprint: Any = None
        self.value: Any = None  # Only while a job catches up.
        self.reference: weakref.ref[Any] | None = None
        with suppress(TypeError):
            self.reference = weakref.ref(visit.value)

    def had(self, key: Any, value: Any) -> bool:
        """Whether a slot held this scalar or this `BaselineObject`."""
        earlier = (self.slots or {}).get(key, MISSING)
        return earlier is value or (is_scalar(value) and same_scalar(earlier, value))


class Baseline:
    """A job's objects when its first training loop began. It keeps none of them alive, unless `for_restore`.

    A resumed job runs the same set-up, so the same way from a variable leads to the corresponding object.

    Attributes:
        is_late: Whether it was taken only at the first step. Numbers then count as changed.
        shared: By id, where each string and float was, so that a copy of a setting is saved as a reference to it.
        pinned: By id, the objects inside long containers.
    """

    def __init__(self, roots: Roots, *, for_restore: bool = False, is_late: bool = False) -> None:
        self.for_restore, self.is_late = for_restore, is_late
        self.roots: dict[tuple[Any, ...], BaselineObject] = {}
        self.shared: dict[int, tuple[BaselineObject, Any, Any]] = {}
        self.pinned: dict[int, Any] = {}
        self._objects: dict[int, BaselineObject] = {}
        self.add(roots)

    @collector_paused()
    def add(self, roots: Roots) -> None:
        """Add what `roots` lead to and is not yet known, such as a module that the loop has just imported."""
        checksums: dict[int, int] = {}
        known: dict[int, BaselineObject] = {}
        pinned = self.pinned if self.for_restore else None

        def is_leaf(visit: Visit) -> bool:
            if visit.parent is None:
                return False
            if found := self.find(visit.value):
                known[id(visit.value)] = found
            elif is_long(visit.value) and (checksum := contents_checksum(visit.value, pinned)) is not None:
                checksums[id(visit.value)] = checksum
            return id(visit.value) in known or id(visit.value) in checksums

        visits: dict[int, Visit] = {}
        walk(roots, visits, is_leaf)
        made: dict[int, BaselineObject] = dict(known)
        for number, visit in visits.items():
            if number not in known:
                made[number] = BaselineObject(visit, made[id(visit.parent.value)] if visit.parent else None)
        for number, visit in visits.items():
            if number not in known and not _is_restarted(visit):
                self._record(visit, made, checksums.get(number))

    def find(self, value: Any) -> BaselineObject | None:
        """Return the record of an object. For a list or a dict it may be that of a dead one."""
        found = self._objects.get(id(value))
        if found is None or found.type is not type(value) or (found.reference and found.reference() is not value):
            return None
        return found

    def __iter__(self) -> Iterator[BaselineObject]:
        yield from self.roots.values()
        yield from self._objects.values()

    def release(self) -> None:
        self.for_restore, self.pinned = False, {}
        for each in self:
            each.value = None

    def has_scalar(self, root: tuple[Any, ...], name: str, value: Any) -> bool:
        return root in self.roots and not self.is_late and self.roots[root].had(name, value)

    def _record(self, visit: Visit, made: dict[int, BaselineObject], checksum: int | None) -> None:
        record = made[id(visit.value)]
        record.value = visit.value if self.for_restore else None
        if visit.parent is None:
            self.roots[visit.key] = record
        else:
            self._objects[id(visit.value)] = record
        if checksum is not None:
            record.slots, record.fingerprint = None, checksum
            return
        record.fingerprint = fingerprint(visit)
        record.slots = {key: each if is_scalar(each) else made[id(each)] for key, each in visit.slots.items()}
        for key, each in record.slots.items():
            if (type(each) is str and len(each) >= _SHORTEST_SHARED_STRING) or (
                type(each) is float and each * 0 == 0 != each
            ):
                self.shared.setdefault(id(each), (record, key, each))


def fingerprint(visit: Visit) -> Any:
    try:
        return visit.kind.fingerprint(visit.value)
    except Exception as error:
        debug("cannot tell whether %s changes: %r", describe(visit), error)
        visit.kind = ALL_KINDS["Opaque"]
        return None


def _is_restarted(visit: Visit) -> bool:
    """Whether only a loader's iterator leads here. A resumed job starts that again, with other objects."""
    while visit.is_private and visit.parent is not None:
        if visit.parent.kind.name == "LoaderIterator" and visit.key != "loader":
            return True
        visit = visit.parent
    return False
