"""A fast path for `weights_only` loads of plain containers of plain tensors.

torch's `weights_only` unpickler is a security boundary, and it is slow. This one reads a strict subset of what that
accepts, opcode for opcode with the same meaning: numbers, strings, lists, tuples, dicts, `OrderedDict`s, dense tensors
and parameters. It refuses nothing. At the first thing that is not plain it stops, and torch reads the pickle from its
start and decides. Nothing that was done until then has an effect, apart from the storages, which torch keeps.
"""

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

_START = pickle.PROTO + b"\x02"  # torch warns of any other protocol.
_UINT16, _UINT32, _INT32, _DOUBLE = (struct.Struct(code).unpack_from for code in ("<H", "<I", "<i", ">d"))
_CONSTANTS = {pickle.NONE[0]: None, pickle.NEWTRUE[0]: True, pickle.NEWFALSE[0]: False, pickle.EMPTY_TUPLE[0]: ()}


class NotPlainError(Exception):
    """The pickle has to be left to torch."""


def unpickle_plain(
    data: bytes,
    names: Mapping[bytes, object],
    functions: Mapping[int, Callable[..., Any]],
    load_storage: Callable[[tuple[Any, ...]], object],
) -> Any:
    """Return the object in `data`, or raise `NotPlainError`.

    Args:
        data: A pickle.
        names: The globals that it may name, by their two lines in a pickle.
        functions: What to call in place of each global that may be called, by the global's `id`.
        load_storage: torch's `persistent_load`.
    """
    try:
        if data.startswith(_START):
            return _run(data, names, functions, load_storage)
    except (LookupError, TypeError, ValueError, struct.error) as error:  # torch has its own words for these.
        raise NotPlainError(repr(error)) from None
    raise NotPlainError("its protocol is not 2")


def _run(
    data: bytes,
    names: Mapping[bytes, object],
    functions: Mapping[int, Callable[..., Any]],
    load_storage: Callable[[tuple[Any, ...]], object],
) -> Any:
    """Opcodes are numbers, and the most frequent come first, because this loop takes 30 turns for each tensor."""
    stack: list[Any] = []
    below_marks: list[list[Any]] = []
    memo: dict[int, Any] = {}
    at = len(_START)
    while True:
        opcode = data[at]
        at += 1
        if opcode == 0x72:  # LONG_BINPUT
            memo[_UINT32(data, at)[0]] = stack[-1]
            at += 4
        elif opcode == 0x68:  # BINGET
            stack.append(memo[data[at]])
            at += 1
        elif opcode == 0x4B:  # BININT1
            stack.append(data[at])
            at += 1
        elif opcode == 0x28:  # MARK
            below_marks.append(stack)
            stack = []
        elif opcode == 0x74:  # TUPLE
            items, stack = stack, below_marks.pop()
            stack.append(tuple(items))
        elif opcode == 0x52:  # REDUCE
            arguments = stack.pop()
            stack[-1] = functions[id(stack[-1])](*arguments)
        elif opcode == 0x58:  # BINUNICODE. If it is cut short, there is no next opcode.
            start = at + 4
            at = start + _UINT32(data, at)[0]
            stack.append(data[start:at].decode())
        elif opcode in _CONSTANTS:
            stack.append(_CONSTANTS[opcode])
        elif opcode == 0x4D:  # BININT2
            stack.append(_UINT16(data, at)[0])
            at += 2
        elif opcode == 0x85:  # TUPLE1
            stack[-1] = (stack[-1],)
        elif opcode == 0x86:  # TUPLE2
            stack[-2:] = [(stack[-2], stack[-1])]
        elif opcode == 0x51 and type(stack[-1]) is tuple and stack[-1][0] == "storage":  # BINPERSID
            stack[-1] = load_storage(stack[-1])
        elif opcode == 0x6A:  # LONG_BINGET
            stack.append(memo[_UINT32(data, at)[0]])
            at += 4
        elif opcode == 0x4A:  # BININT
            stack.append(_INT32(data, at)[0])
            at += 4
        elif opcode == 0x71:  # BINPUT
            memo[data[at]] = stack[-1]
            at += 1
        elif opcode == 0x47:  # BINFLOAT
            stack.append(_DOUBLE(data, at)[0])
            at += 8
        elif opcode == 0x87:  # TUPLE3
            stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
        elif opcode == 0x7D:  # EMPTY_DICT
            stack.append({})
        elif opcode == 0x5D:  # EMPTY_LIST
            stack.append([])
        elif opcode == 0x73 and type(stack[-3]) in (dict, OrderedDict):  # SETITEM
            value, key = stack.pop(), stack.pop()
            stack[-1][key] = value
        elif opcode == 0x75 and type(below_marks[-1][-1]) in (dict, OrderedDict):  # SETITEMS
            items, stack = stack, below_marks.pop()
            for key, value in zip(items[::2], items[1::2], strict=True):
                stack[-1][key] = value
        elif opcode == 0x61 and type(stack[-2]) is list:  # APPEND
            stack[-2].append(stack.pop())
        elif opcode == 0x65 and type(below_marks[-1][-1]) is list:  # APPENDS
            items, stack = stack, below_marks.pop()
            stack[-1].extend(items)
        elif opcode == 0x62 and type(stack[-2]) is OrderedDict and type(stack[-1]) is dict:  # BUILD, of a state_dict
            vars(stack[-2]).update(stack.pop())
        elif opcode == 0x8A:  # LONG1
            start, at = at + 1, at + 1 + data[at]
            stack.append(int.from_bytes(data[start:at], "little", signed=True))
        elif opcode == 0x63:  # GLOBAL
            start, at = at, data.index(b"\n", data.index(b"\n", at) + 1) + 1
            stack.append(names[data[start:at]])
        elif opcode == 0x2E:  # STOP
            return stack.pop()
        else:
            raise NotPlainError(f"it has opcode {opcode:#x} at byte {at - 1}")
