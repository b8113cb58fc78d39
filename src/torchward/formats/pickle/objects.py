"""Inert descriptions of the objects in a pickle."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torchward.formats.errors import CannotJudge

_MAX_STATES = 8  # A pickler sets an object's state once.
# The functions with which torch, numpy and JAX unpickle a tensor or an array.
_ARRAY_MAKERS = frozenset(
    {"_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_parameter", "_rebuild_from_type_v2"}
    | {"_reconstruct", "_frombuffer", "_reconstruct_array", "NumpyArrayWrapper"}
)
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
    """The name of a class or a function."""

    module: str
    name: str


@dataclass(slots=True, eq=False)
class Storage:
    """The reference that torch pickles in place of a tensor's bytes."""

    kind: Global
    key: str
    location: str
    count: int
    size: int


@dataclass(slots=True, eq=False)
class Node:
    """A container or an object.

    For an object, `recipe` is the function that makes it and its arguments. `pairs` alternates keys and values.
    """

    kind: Literal["dict", "list", "set", "frozenset", "reduce", "newobj", "newobj_ex"]
    recipe: tuple[Any, ...] = ()
    items: list[Any] = field(default_factory=list)
    pairs: list[Any] = field(default_factory=list)
    states: tuple[Any, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Unread:
    """A long string or bytes object that was not read. This is the span of its opcode and contents in the source."""

    offset: int
    length: int


class OldString(str):
    """A Python 2 `str`, decoded as Latin-1."""


class Pickle(NamedTuple):
    """A pickle that has been read, and that ends at the offset `end`.

    `root` is useful only if objects were kept. `opcodes_beyond_torch` means that `weights_only` cannot read it.
    `has_views` means that a storage is a slice of another, as in torch 0.3.
    """

    root: Any
    end: int
    protocol: int
    storages: dict[str, Storage]
    globals: frozenset[Global]
    opcodes_beyond_torch: bool
    has_views: bool


def as_dict(value: object) -> dict[str, Any]:
    """Return the entries of a pickled dict that have string keys. Anything but a dict gives an empty one."""
    pairs = value.pairs if isinstance(value, Node) else []
    return {key: item for key, item in zip(pairs[::2], pairs[1::2], strict=True) if isinstance(key, str)}


def is_array(value: object) -> bool:
    """Whether `value` describes a tensor or a numpy array."""
    return type(value) is Node and bool(value.recipe) and makes_array(value.recipe[0])


def makes_array(function: object) -> bool:
    return type(function) is Global and function.name in _ARRAY_MAKERS


def is_joblib_array_class(value: object) -> bool:
    """Whether `value` is the class that joblib pickles just before it writes an array's raw bytes."""
    return type(value) is Global and value.name == "NumpyArrayWrapper"


def numpy_item_size(code: str) -> int | None:
    """Return the item size of a dtype such as `<f4`, or None for objects. Raises `ValueError`."""
    if not (match := re.fullmatch(r"[<>|=]?([a-zA-Z])(\d{0,12})(\[\w+\])?", code)):
        raise ValueError
    return None if match[1] == "O" else int(match[2]) * (4 if match[1] == "U" else 1)


def describe_call(function: object, arguments: Any) -> Node:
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
    """Return the storage that a persistent id refers to, and add it to `storages`. Raises `ValueError`."""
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
