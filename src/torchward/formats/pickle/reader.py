"""Read a pickle without running it: nothing is imported, called or hashed.

The standard unpickler is not safe even with inert classes. One large memo index makes it allocate 64 GB, and a deeply
nested tuple as a dict key crashes the interpreter.
"""

import math
import re
import struct
from collections.abc import Callable
from typing import Any

from torchward.formats.errors import CannotJudge, Corrupt, Truncated
from torchward.formats.pickle.objects import (
    Global,
    Node,
    OldString,
    Pickle,
    Storage,
    Unread,
    as_dict,
    describe_call,
    is_joblib_array_class,
    makes_array,
    numpy_item_size,
    resolve_persistent_id,
    set_state,
)
from torchward.formats.source import Source

MAX_OPCODES = 32_000_000  # A plain tensor counts as about four, and a thousand numbers in a list as one.
MAX_OPCODES_KEPT = 8_000_000  # When objects are kept: to name tensors, to repair, and for joblib's arrays.
MAX_NESTING = 10_000
MAX_STACK = 1_000_000
MAX_GLOBALS = 100_000

_LONGEST_TEXT = 256
_LONGEST_TEXT_KEPT = 4096
_WINDOW = 256 << 10
_MARGIN = 32 << 10  # More bytes than any one opcode needs in the window.
_HAS_OBJECTS = 0x1  # NPY_ITEM_HASOBJECT, in the flags of a numpy dtype.
_MAX_DIMENSIONS = 64

_UINT32 = struct.Struct("<I").unpack_from
_NUMBERS = re.compile(rb"(?:G.{8}|K.|M..|J....|[N\x88\x89]){1,1000}e", re.DOTALL).match
# The opcodes of a plain tensor after the first of its kind, from the MARK of its arguments to its REDUCE.
_TENSOR = re.compile(
    rb"\((GET)(GET)X([\1-\7])\0{3}(\d+)(PUT)(GET)(INT)tPUTQINTSHAPESHAPE[\x88\x89]GET\)RPUTtPUTR(PUT)".replace(
        b"SHAPE", rb"(?:\)|INT{1,3}[\x85-\x87]PUT|\(INT{4,64}tPUT)"
    )
    .replace(b"INT", rb"(?:K.|M..|J...[\0-\x7f])")
    .replace(b"GET", rb"(?:h.|j....)")
    .replace(b"PUT", rb"(?:r....|q.)"),
    re.DOTALL,
).match
_STARTS_NUMBER = frozenset(b"GKMJN\x88\x89")
_LENGTH_BYTES = {0x8C: 1, 0x8D: 8, 0x55: 1, 0x54: 4, 0x43: 1, 0x42: 4, 0x8E: 8, 0x96: 8, 0x8A: 1, 0x8B: 4}
_UNREAD_OPCODES = {0: b"PSVFpgiodl", 1: b"PSVFpgiodl", 2: b"o"}  # By protocol. `o` is an old-style class of Python 2.

# When objects are not kept, these two stand for all of them.
_DROPPED = Node("list")
_DROPPED_ARRAY = Node("reduce", (Global("torch._utils", "_rebuild_tensor_v2"), ()))

OnPairs = Callable[[list[Any], str | None], None]
"""Takes alternating keys and values of a dict, and that dict's own key: None at the top, and "" if it has none."""


def read_pickle(
    source: Source,
    offset: int = 0,
    *,
    keep: bool = False,
    on_pairs: OnPairs | None = None,
    max_opcodes: int = MAX_OPCODES,
) -> Pickle:
    """Read the pickle at `offset`. Raises `Truncated`, `Corrupt` or `CannotJudge`.

    Without `keep`, containers and objects are dropped as they are read, so memory stays small. `on_pairs` is called
    with the entries that go into each dict.
    """
    # This loop limits the speed of checking many small tensors, so it uses locals and tests common opcodes first.
    max_opcodes = min(max_opcodes, MAX_OPCODES_KEPT) if keep else max_opcodes
    start, longest = offset, _LONGEST_TEXT_KEPT if keep else _LONGEST_TEXT
    stack: list[Any] = []
    push, pop = stack.append, stack.pop
    marks: list[int] = []
    memo: list[Any] = []
    storages: dict[str, Storage] = {}
    names: set[Global] = set()
    protocol, beyond_torch, has_views = 0, False, False
    data, at, refill_at = b"", 0, 0
    try:
        for _ in range(max_opcodes):
            if at >= refill_at:
                offset += at
                data, at = source.read(offset, _WINDOW), 0
                refill_at = _WINDOW - _MARGIN
                _check_limits(len(stack), len(names), len(memo), max_opcodes)
            op = data[at]
            at += 1
            if op == 0x72 or op == 0x71:  # LONG_BINPUT, BINPUT
                index = _UINT32(data, at)[0] if op == 0x72 else data[at]
                at += 4 if op == 0x72 else 1
                if index == len(memo):
                    memo.append(stack[-1])
                else:
                    _remember(memo, index, stack[-1], min(offset + at + _MARGIN, max_opcodes // 4))
            elif op == 0x68:  # BINGET
                push(memo[data[at]])
                at += 1
            elif op == 0x4B:  # BININT1
                push(data[at])
                at += 1
            elif op == 0x28:  # MARK
                if (
                    data[at] == 0x28
                    and not keep
                    and (tensor := _TENSOR(data, at))
                    and _skip_tensor(tensor, memo, storages)
                ):
                    stack[-1], at = _DROPPED_ARRAY, tensor.end()
                    continue
                if data[at] in _STARTS_NUMBER and not keep and (numbers := _NUMBERS(data, at)):
                    at = numbers.end()
                    continue
                marks.append(len(stack))
                if len(marks) > MAX_NESTING:
                    raise CannotJudge(f"has a pickle nested past the limit of {MAX_NESTING:,} levels")
            elif op == 0x74:  # TUPLE
                mark = marks.pop()
                stack[mark:] = (tuple(stack[mark:]) if keep or len(stack) - mark < 7 else _DROPPED,)
            elif op == 0x52:  # REDUCE
                arguments = pop()
                if keep:
                    stack[-1] = describe_call(stack[-1], arguments)
                else:
                    stack[-1] = _DROPPED_ARRAY if makes_array(stack[-1]) else _DROPPED
            elif op == 0x58:  # BINUNICODE
                length = _UINT32(data, at)[0]
                at += 4 + length
                if length <= longest:
                    push(str(data[at - length : at], "utf-8", "surrogatepass"))
                else:
                    push(Unread(offset + at - length - 5, length + 5))
            elif 0x85 <= op <= 0x87:  # TUPLE1, TUPLE2, TUPLE3
                first = 0x84 - op
                stack[first] = tuple(stack[first:]) if keep else _DROPPED
                del stack[len(stack) + first + 1 :]
            elif op == 0x51:  # BINPERSID
                identity = stack[-1]
                stack[-1] = resolve_persistent_id(identity, storages)
                has_views = has_views or (len(identity) == 6 and identity[5] is not None)
            elif op == 0x89 or op == 0x88:  # NEWFALSE, NEWTRUE
                push(op == 0x88)
            elif op == 0x29:  # EMPTY_TUPLE
                push(())
            elif op == 0x4D:  # BININT2
                push(data[at] | data[at + 1] << 8)
                at += 2
            elif op == 0x94:  # MEMOIZE
                memo.append(stack[-1])
                beyond_torch = True
            elif op == 0x6A:  # LONG_BINGET
                at += 4
                push(memo[_UINT32(data, at - 4)[0]])
            elif op == 0x4A or op == 0x47:  # BININT, BINFLOAT
                push(struct.unpack_from("<i" if op == 0x4A else ">d", data, at)[0])
                at += 4 if op == 0x4A else 8
            elif op == 0x4E:  # NONE
                push(None)
            elif op == 0x7D or op == 0x5D or op == 0x8F:  # EMPTY_DICT, EMPTY_LIST, EMPTY_SET
                push(Node("dict" if op == 0x7D else "list" if op == 0x5D else "set") if keep else _DROPPED)
            elif op in b"usea\x90":  # SETITEMS, SETITEM, APPENDS, APPEND, ADDITEMS
                mark = len(stack) - 2 if op == 0x73 else len(stack) - 1 if op == 0x61 else marks.pop()
                items, are_pairs = stack[mark:], op in b"us"
                del stack[mark:]
                if type(stack[-1]) is Global:
                    raise CannotJudge("has a pickle that fills a global container")
                if type(stack[-1]) is not Node or (are_pairs and len(items) % 2):
                    raise ValueError
                if are_pairs and on_pairs:
                    on_pairs(items, None if len(stack) <= 2 else stack[-2] if type(stack[-2]) is str else "")
                if keep:
                    (stack[-1].pairs if are_pairs else stack[-1].items).extend(items)
            elif op == 0x62:  # BUILD
                state = pop()
                if keep:
                    set_state(stack[-1], state)
                    if stack[-1].recipe and is_joblib_array_class(stack[-1].recipe[0]):
                        at = _joblib_array_end(state, source, offset + at) - offset
            elif op == 0x81 or op == 0x92:  # NEWOBJ, NEWOBJ_EX
                first = -2 if op == 0x81 else -3
                if is_joblib_array_class(stack[first]) and not keep:  # Its shape and dtype are needed, so start again.
                    return read_pickle(source, start, keep=True, on_pairs=on_pairs, max_opcodes=max_opcodes)
                stack[first] = Node("newobj" if op == 0x81 else "newobj_ex", tuple(stack[first:])) if keep else _DROPPED
                del stack[first + 1 :]
            elif op == 0x63:  # GLOBAL
                module, at = _line(data, at)
                name, at = _line(data, at)
                push(Global(module, name))
                names.add(stack[-1])
            elif op in _LENGTH_BYTES:
                begin = at + _LENGTH_BYTES[op]
                length = int.from_bytes(data[at:begin], "little")
                opcode_offset, at = offset + at - 1, begin + length
                value = _literal(op, data[begin:at]) if length <= longest else None
                push(Unread(opcode_offset, offset + at - opcode_offset) if value is None else value)
                beyond_torch = beyond_torch or op not in b"U\x8a"
            elif op == 0x80:  # PROTO
                protocol = data[at]
                at += 1
                if protocol > 5:
                    raise ValueError
            elif op == 0x2E:  # STOP
                return Pickle(pop(), offset + at, protocol, storages, frozenset(names), beyond_torch, has_views)
            else:
                beyond_torch = True
                at = _rare_opcode(op, data, at, stack, marks, names, protocol)
    except (IndexError, ValueError, struct.error) as error:
        ran_out = isinstance(error, struct.error | _UnfinishedLine) or at + 1 >= len(data)
        if ran_out and len(data) < _WINDOW:
            raise Truncated("ends inside its pickle") from None
        raise Corrupt(f"has a broken pickle, near byte {offset + at:,} of it") from None
    raise CannotJudge(f"has a pickle past the limit of {max_opcodes:,} opcodes")


class _UnfinishedLine(ValueError):
    """A line of text has no end."""


def _joblib_array_end(wrapper_state: object, source: Source, start: int) -> int:
    """Return the end of an array that joblib wrote into the middle of the pickle (see `joblib.numpy_pickle`)."""
    fields = as_dict(wrapper_state)
    match fields.get("dtype"), fields.get("shape"):
        case Node(recipe=(_, (str(code), *_)), states=((_, _, _, _, _, _, _, int(flags), *_),)), tuple(shape):
            if len(shape) > _MAX_DIMENSIONS or not all(type(length) is int and length >= 0 for length in shape):
                raise ValueError
            if flags & _HAS_OBJECTS or (item_size := numpy_item_size(code)) is None:
                try:
                    return read_pickle(source, start).end  # An array of objects is a pickle of its own.
                except RecursionError:
                    raise CannotJudge("has joblib arrays nested past Python's recursion limit") from None
            if fields.get("numpy_array_alignment_bytes") is not None:  # Since joblib 1.2.
                start += 1 + int.from_bytes(source.read(start, 1), "little")
            return start + item_size * int(math.prod(shape))
    raise CannotJudge("has a joblib array of a kind that torchward does not know")


def _skip_tensor(tensor: re.Match[bytes], memo: list[Any], storages: dict[str, Storage]) -> bool:
    """Apply a tensor's thirty opcodes at once. If their memo indexes are unusual, do nothing and return False."""
    tag, kind, length, key, first, location, count, last = tensor.groups()
    number = int.from_bytes
    objects = number(last[1:], "little") - len(memo)
    if number(first[1:], "little") != len(memo) or not 4 <= objects <= 6 or length[0] != len(key):
        return False
    tag, kind = memo[number(tag[1:], "little")], memo[number(kind[1:], "little")]
    memo.append(key.decode())
    resolve_persistent_id(
        (tag, kind, memo[-1], memo[number(location[1:], "little")], number(count[1:], "little")), storages
    )
    memo += [_DROPPED] * objects
    return True


def _check_limits(stack: int, names: int, memo: int, max_opcodes: int) -> None:
    for used, limit, what in (
        (stack, MAX_STACK, "unfinished objects"),
        (names, MAX_GLOBALS, "globals"),
        (memo, max_opcodes // 4, "objects"),
    ):
        if used > limit:
            raise CannotJudge(f"has a pickle past the limit of {limit:,} {what}")


def _remember(memo: list[Any], index: int, value: object, highest: int) -> None:
    """Store `value` at a memo index that is out of turn. Python 2 numbered objects from 1."""
    if index > highest:
        raise CannotJudge(f"has a pickle that numbers an object {index:,}, past the limit for its length")
    memo.extend([None] * (index + 1 - len(memo)))
    memo[index] = value


def _line(data: bytes, at: int) -> tuple[str, int]:
    if (end := data.find(b"\n", at, at + _LONGEST_TEXT_KEPT)) < 0:
        raise _UnfinishedLine if at + _LONGEST_TEXT_KEPT > len(data) else ValueError
    return data[at:end].decode(), end + 1


def _literal(op: int, raw: bytes) -> object:
    if op in b"\x8c\x8d":  # SHORT_BINUNICODE, BINUNICODE8
        return str(raw, "utf-8", "surrogatepass")
    if op in b"UT":  # SHORT_BINSTRING, BINSTRING
        return OldString(raw, "latin-1")
    return int.from_bytes(raw, "little", signed=True) if op == 0x8A else None  # LONG1


def _rare_opcode(
    op: int, data: bytes, at: int, stack: list[Any], marks: list[int], names: set[Global], protocol: int
) -> int:
    if op == 0x95:  # FRAME
        return at + 8
    if op == 0x93:  # STACK_GLOBAL
        name, module = stack.pop(), stack.pop()
        if not (isinstance(module, str) and isinstance(name, str)):
            raise CannotJudge(f"has a pickle with a global whose name is past the limit of {_LONGEST_TEXT} bytes")
        if "\n" in module + name:
            raise ValueError
        stack.append(Global(module, name))
        names.add(stack[-1])
    elif op in b"IL":  # INT, LONG
        text, at = _line(data, at)
        stack.append(text == "01" if text in ("00", "01") else int(text.removesuffix("L")))
    elif op == 0x91:  # FROZENSET
        mark = marks.pop()
        stack[mark:] = (Node("frozenset", items=stack[mark:]),)
    elif op == 0x31 or (op == 0x30 and marks and marks[-1] == len(stack)):  # POP_MARK, POP
        del stack[marks.pop() :]
    elif op == 0x30:
        stack.pop()
    elif op == 0x32:  # DUP
        stack.append(stack[-1])
    elif op in b"\x82\x83\x84\x97\x98" or op in _UNREAD_OPCODES.get(protocol, b""):
        raise CannotJudge(f"has a pickle with an opcode that torchward does not read, {op:#x}")
    else:
        raise ValueError
    return at
