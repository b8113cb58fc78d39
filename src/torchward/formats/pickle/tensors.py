"""Find the tensors in a pickled object, and name them as `state_dict` would: `model.fc.weight`."""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torchward.formats.errors import CannotJudge
from torchward.formats.pickle.objects import Global, Node, Storage
from torchward.formats.pickle.reader import MAX_NESTING

MAX_VISITS = 5_000_000
_MAX_NAMES_PER_CONTAINER = 4
_LONGEST_NAME = 1000
_LEFT_OUT_OF_NAMES = frozenset({"_modules", "_parameters", "_buffers"})

UNNAMED = "(the saved tensor)"


class _TreePosition(NamedTuple):
    value: Any
    label: str | None
    parent: "_TreePosition | None"
    depth: int


class _VisitBudget:
    """A limit on steps. Shared objects can make the walk of a small pickle take exponential time."""

    def __init__(self) -> None:
        self._left = MAX_VISITS

    def spend(self) -> None:
        self._left -= 1
        if self._left < 0:
            raise CannotJudge(f"has a pickle whose objects take more than the limit of {MAX_VISITS:,} steps to visit")


def tensors_in(root: object, keys: Collection[str]) -> list[tuple[str, object]]:
    """Return the name and the value of each tensor that uses any of the storages `keys`, in saved order.

    A tied tensor appears under each of its names.
    """
    budget = _VisitBudget()
    found = []
    visits: Counter[int] = Counter()
    places = [_TreePosition(root, None, None, 0)]
    while places:
        place = places.pop()
        if _is_tensor(place):
            if _uses(place.value, keys, budget):
                labels = [step.label for step in _ancestors(place, budget) if step.label is not None]
                found.append((".".join(reversed(labels))[-_LONGEST_NAME:] or UNNAMED, place.value))
            continue
        if place.depth > MAX_NESTING:
            raise CannotJudge(f"has objects nested past the limit of {MAX_NESTING:,} levels")
        visits[id(place.value)] += 1
        if (seen := visits[id(place.value)]) > _MAX_NAMES_PER_CONTAINER:
            continue
        if seen == 1 or not any(step.value is place.value for step in _ancestors(place.parent, budget)):
            places += reversed(
                [_TreePosition(part, label, place, place.depth + 1) for label, part in _parts(place.value, budget)]
            )
    return found


def _is_tensor(place: _TreePosition) -> bool:
    value = place.value
    if isinstance(value, tuple):
        # A quantized layer's (weight, bias) is kept or lost together. Without its bias it would load, and be wrong.
        return (place.label or "").endswith("_packed_params")
    maker = value.recipe[0] if isinstance(value, Node) and value.recipe else None
    if isinstance(maker, Global) and maker.module.partition(".")[0] == "torch":
        return maker.name.startswith("_rebuild") or maker.name.endswith(("Tensor", "Parameter"))
    return isinstance(value, Storage)


def _uses(tensor: object, keys: Collection[str], budget: _VisitBudget) -> bool:
    pending, seen = [tensor], set()
    while pending:
        value = pending.pop()
        if isinstance(value, Storage):
            if value.key in keys:
                return True
        elif id(value) not in seen:
            seen.add(id(value))
            pending += [part for _, part in _parts(value, budget)]
    return False


def _ancestors(place: _TreePosition | None, budget: _VisitBudget) -> Iterator[_TreePosition]:
    while place is not None:
        budget.spend()
        yield place
        place = place.parent


def _parts(value: object, budget: _VisitBudget) -> Iterator[tuple[str | None, object]]:
    """Yield the children of `value` that could lead to a storage, each with the label that it adds to a name."""
    for number, (label, part) in enumerate(_labelled(value)):
        if number % 8 == 0:
            budget.spend()
        if part != () and isinstance(part, Node | Storage | tuple):
            budget.spend()
            yield (None if label is None or label in _LEFT_OUT_OF_NAMES else str(label)), part


def _labelled(value: object) -> Iterator[tuple[str | int | float | None, object]]:
    if isinstance(value, tuple):
        yield from enumerate(value)
    elif isinstance(value, Node):
        yield from ((None, part) for part in value.recipe + value.states)
        yield from enumerate(value.items)
        for number, (key, part) in enumerate(zip(value.pairs[::2], value.pairs[1::2], strict=True)):
            if isinstance(key, str | int | float):
                yield key, part
            else:
                yield from ((number, key), (number, part))
