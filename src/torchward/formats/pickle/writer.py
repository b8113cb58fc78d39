"""Write a pickle that `reader` has read, without some tensors. No opcode is added that `weights_only` refuses."""

import pickle as opcodes
import struct
from collections.abc import Collection, Iterator
from typing import Any

from torchward.formats.pickle.objects import Global, Node, OldString, Storage, Unread
from torchward.formats.source import Source

_BATCH = 1000
_EMPTY = {"dict": opcodes.EMPTY_DICT, "list": opcodes.EMPTY_LIST, "set": opcodes.EMPTY_SET}
_CALLS = {"reduce": opcodes.REDUCE, "newobj": opcodes.NEWOBJ, "newobj_ex": opcodes.NEWOBJ_EX}


def write_pickle(root: object, protocol: int, source: Source, without: Collection[int]) -> Iterator[bytes]:
    """Yield the pickle of `root` in pieces. Long strings are copied from `source`.

    An object whose `id` is in `without` is left out of a dict. Anywhere else it becomes None, so that its
    neighbours keep their indexes.
    """
    memo: dict[int, int] = {}

    def put(value: object) -> bytes:
        index = memo.setdefault(id(value), len(memo))
        return opcodes.LONG_BINPUT + struct.pack("<I", index)

    def steps(value: Any) -> Iterator[Any]:
        """Yield the bytes to write, and between them the values to pickle next."""
        if id(value) in without:
            yield opcodes.NONE
        elif id(value) in memo:
            yield opcodes.LONG_BINGET + struct.pack("<I", memo[id(value)])
        elif isinstance(value, Node):
            yield from _creation(value)
            yield put(value)
            yield from _filling(value, without)
        elif isinstance(value, Storage):
            identity = _text("storage"), value.kind, _text(value.key), _text(value.location), value.count
            yield from (opcodes.MARK, *identity, opcodes.TUPLE, opcodes.BINPERSID, put(value))
        elif isinstance(value, tuple):
            yield from (opcodes.MARK, *value, opcodes.TUPLE)
            yield put(value)
        elif isinstance(value, Unread):
            yield from source.chunks(value.offset, value.length)
            yield put(value)
        elif isinstance(value, str | Global):
            yield _named(value) + put(value)
        else:
            yield opcodes.dumps(value, protocol=2)[2:-1]  # A number, a bool or None, without PROTO and STOP.

    yield opcodes.PROTO + bytes([max(2, protocol)])
    pending = [steps(root)]  # A pickle may be nested too deeply for recursion.
    while pending:
        for step in pending[-1]:
            if not isinstance(step, bytes):
                pending.append(steps(step))
                break
            yield step
        else:
            pending.pop()
    yield opcodes.STOP


def _creation(node: Node) -> Iterator[Any]:
    if node.kind == "frozenset":
        yield from (opcodes.MARK, *node.items, opcodes.FROZENSET)
    else:
        yield from (*node.recipe, _EMPTY.get(node.kind) or _CALLS[node.kind])


def _filling(node: Node, without: Collection[int]) -> Iterator[Any]:
    entries = zip(node.pairs[::2], node.pairs[1::2], strict=True)
    pairs = [
        part for key, value in entries if id(key) not in without and id(value) not in without for part in (key, value)
    ]
    items = [] if node.kind == "frozenset" else node.items
    add_items = opcodes.ADDITEMS if node.kind == "set" else opcodes.APPENDS
    for values, opcode in ((items, add_items), (pairs, opcodes.SETITEMS)):
        for start in range(0, len(values), _BATCH):
            yield from (opcodes.MARK, *values[start : start + _BATCH], opcode)
    for state in node.states:
        yield from (state, opcodes.BUILD)


def _named(value: str | Global) -> bytes:
    if isinstance(value, Global):
        return opcodes.GLOBAL + f"{value.module}\n{value.name}\n".encode(errors="surrogatepass")
    if not isinstance(value, OldString):
        return _text(value)
    if len(value) < 256:
        return opcodes.SHORT_BINSTRING + bytes([len(value)]) + value.encode("latin-1")
    return opcodes.BINSTRING + struct.pack("<I", len(value)) + value.encode("latin-1")


def _text(value: str) -> bytes:
    data = value.encode(errors="surrogatepass")
    return opcodes.BINUNICODE + struct.pack("<I", len(data)) + data
