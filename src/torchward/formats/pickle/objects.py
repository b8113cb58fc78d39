"""What a pickle holds, as inert descriptions of its objects."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torchward.formats.errors import CannotJudge

_MAX_STATES = 8  # A pickler sets an object's state once.
_ITEM_SIZES = {
    f"{kind}Storage": size
    for size, kinds in {
        1: "Untyped Byte Char Bool QInt8 QUInt8 QUInt4x2 QUInt2x4",
        2: "Half BFloat16 Short",
        4: "Float Int QInt32",
        8: "Double Long ComplexFloat",
        16: "ComplexDouble",
    }.items()
    for kind in kinds.split()
}


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str


@dataclass(slots=True, eq=False)
class Storage:
    """What torch pickles in the place of a tensor's bytes."""

    kind: Global
    key: str
    location: str
    count: int
    size: int


@dataclass(slots=True, eq=False)
class Node:
    """A container or an object. A call's `recipe` is its function and arguments. `pairs` is key, value, key, value."""

    kind: Literal["dict", "list", "set", "frozenset", "reduce", "newobj", "newobj_ex"]
    recipe: tuple[Any, ...] = ()
    items: list[Any] = field(default_factory=list)
    pairs: list[Any] = field(default_factory=list)
    states: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Unread:
    """A long string, or bytes: where its opcode and its contents lie in the source."""

    offset: int
    length: int


class OldString(str):
    """A Python 2 `str`, decoded as Latin-1."""


class Pickle(NamedTuple):
    """`root` is of use only if objects were kept. `has_views` says that a storage is a slice of another (torch 0.3)."""

    root: Any
    end: int
    protocol: int
    storages: dict[str, Storage]
    globals: frozenset[Global]
    opcodes_beyond_torch: bool
    has_views: bool


def as_dict(value: object) -> dict[str, Any]:
    """The entries of a pickled dict whose keys are strings. Empty for anything else."""
    pairs = value.pairs if isinstance(value, Node) else []
    return {key: item for key, item in zip(pairs[::2], pairs[1::2], strict=True) if isinstance(key, str)}


def call(function: object, arguments: Any) -> Node:
    if function == Global("collections", "OrderedDict") and type(arguments) is tuple and len(arguments) == 1:
        # Python 2 passes an OrderedDict its entries, as a list of lists.
        entries: list[Any] = arguments[0].items if isinstance(arguments[0], Node) else [None]
        if all(isinstance(entry, Node) and len(entry.items) == 2 for entry in entries):
            node = Node("reduce", (function, ()), pairs=[part for entry in entries for part in entry.items])
            entries.clear()
            return node
    return Node("reduce", (function, arguments))


def set_state(target: object, state: object) -> None:
    if not isinstance(target, Node) or len(target.states) > _MAX_STATES:
        raise CannotJudge("has a pickle that sets the state of something other than an object")
    target.states += (state,)


def resolve_persistent_id(identity: Any, storages: dict[str, Storage]) -> object:
    """Also notes a new storage in `storages`. Raises `ValueError` if it is malformed."""
    if type(identity) is tuple and len(identity) == 4 and identity[0] == "module":
        return identity[1]  # The legacy format saves a module's source beside its class.
    if type(identity) is not tuple or len(identity) not in (5, 6) or identity[0] != "storage":
        raise CannotJudge("has a pickle that refers to something other than a storage")
    _, kind, key, location, count = identity[:5]
    if not (isinstance(key, str) and isinstance(location, str) and type(count) is int and type(kind) is Global):
        raise ValueError
    if not (0 <= count < 1 << 63 and key.isprintable()):
        raise ValueError
    if kind.name not in _ITEM_SIZES:
        raise CannotJudge(f"has storages of a kind that torchward does not know, {kind.name}")
    storage = Storage(kind, key, location, count, count * _ITEM_SIZES[kind.name])
    storages.setdefault(key, storage)
    return storage
