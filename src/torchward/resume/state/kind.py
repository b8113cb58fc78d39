"""What the walk over a job's objects needs to know about each kind of object."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

Slots = dict[Any, Any]
"""What an object refers to. A key is an attribute's name, an index, or a dict's key inside a tuple."""

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_LONGEST_SCALAR = 4096

MISSING: Any = type("Missing", (), {})()
"""A value that does not exist here, or that cannot be made and is not needed."""


class CannotRestore(Exception):
    """An object cannot be brought into its saved state. The argument is a clause that says why."""


def is_scalar(value: Any) -> bool:
    kind = type(value)
    return kind in SCALARS and (kind not in (str, bytes) or len(value) <= _LONGEST_SCALAR)


def same_scalar(one: Any, other: Any) -> bool:
    return type(one) is type(other) and bool(one == other or (one != one and other != other))


@dataclass
class SavedObject:
    """One object, as a snapshot holds it.

    Attributes:
        anchor: For an object that existed when the loop began, its index among the snapshot's paths.
        slots: For such an object only the slots that have changed, unless `is_whole`.
        order: The keys of a dict whose keys have changed, in order.
        removed: The slots that it has lost.
        payload: Whatever else its kind needs. `has_payload` is false where that has not changed.
    """

    kind: str
    type_name: tuple[str, str]
    anchor: int | None
    slots: Slots
    is_whole: bool = True
    order: list[Any] | None = None
    removed: tuple[Any, ...] = ()
    has_payload: bool = True
    payload: Any = None


@dataclass(frozen=True)
class Materials:
    """What a kind may use to make or fill an object.

    Attributes:
        live: The object that the resumed job has in the same place, or `MISSING`.
        slots: Returns the restored values of the saved slots.
        find_type: Returns an imported class by its name, without importing or calling anything.
    """

    saved: SavedObject
    live: Any
    slots: Callable[[], Slots]
    find_type: Callable[[tuple[str, str]], type]
    tensors: list[torch.Tensor]


class ObjectKind:
    """The default is an object whose state is all in its slots.

    Attributes:
        is_mutable: Whether it is filled after it is made. Otherwise it is made from its slots.
        is_iterator: Whether it has a position. An iterator is always saved.
        is_data: Whether its fingerprint is a checksum of contents, which a resumed job must reproduce or load.
        is_opaque: Whether its state cannot be saved. Its fingerprint only shows whether that state has changed.
    """

    is_mutable = True
    is_iterator = False
    is_data = False
    is_opaque = False

    @cached_property
    def name(self) -> str:
        """The name in a snapshot. Renaming a kind's class changes the stored format."""
        return type(self).__name__.removesuffix("Kind")

    def slots(self, value: Any) -> Slots:
        return {}

    def fingerprint(self, value: Any) -> Any:
        """Return a built-in value that changes when the state outside the slots does."""
        return None

    def payload(self, value: Any, tensors: list[torch.Tensor], /) -> Any:
        """Return the state outside the slots as a built-in value. Large parts go into `tensors`."""
        return self.fingerprint(value)

    def hides_state(self, value: Any) -> bool:
        """Whether the object may have state that neither its slots nor its fingerprint show."""
        return False

    def is_fixed(self, key: Any) -> bool:
        """Whether a slot cannot be assigned, so that its object has to be changed in place."""
        return False

    def can_reuse(self, live: Any, saved: SavedObject, is_fixed: bool) -> bool:
        """Whether an object of the right type, which the resumed job has made, can be filled instead of a new one."""
        return True

    def seek(self, live: Any, saved: SavedObject) -> None:
        """Move an iterator towards its saved position."""

    def create(self, materials: Materials) -> Any:
        raise CannotRestore("it cannot be created")

    def fill(self, value: Any, slots: Slots) -> None:
        """Give a mutable object exactly these slots."""

    def load(self, value: Any, materials: Materials) -> None:
        """Apply the payload to a mutable object."""
