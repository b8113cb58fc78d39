"""Which variables a running frame may read before it assigns them again.

A dead variable, such as the image that the last epoch plotted, does not stand in the way of a resume.
"""

import dis
import functools
from types import CodeType, FrameType

from torchward.resume.loops import sources

_NO_NEXT = frozenset(
    {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_ABSOLUTE", "JUMP_FORWARD", "JUMP_BACKWARD"}
)


def may_be_read(frame: FrameType, name: str) -> bool:
    code = frame.f_code
    is_shared = name in code.co_cellvars + code.co_freevars
    return is_shared or name in _globals_of_functions(code) or _is_read_first(code, frame.f_lasti, name)


@functools.cache
def _globals_of_functions(code: CodeType) -> set[str]:
    inner = list(sources.code_objects(code))[1:] if code.co_name == "<module>" else []
    return {each.argval for one in inner for each in dis.get_instructions(one) if each.opname == "LOAD_GLOBAL"}


@functools.lru_cache(maxsize=4096)
def _is_read_first(code: CodeType, offset: int, name: str) -> bool:
    instructions = _instructions(code)
    indices = {each.offset: index for index, each in enumerate(instructions)}
    start = max(index for at, index in indices.items() if at <= offset)
    waiting, seen = [start], {start}
    while waiting:
        each = instructions[index := waiting.pop()]
        # From Python 3.13, one instruction may name two variables.
        if name in (each.argval if type(each.argval) is tuple else [each.argval]) and "CONST" not in each.opname:
            if each.opname.startswith("STORE_") and "LOAD" not in each.opname and each.opname != "STORE_ATTR":
                continue
            if "LOAD" in each.opname and not each.opname.endswith(("_ATTR", "_METHOD")):
                return True
        following = [] if each.opname in _NO_NEXT else [index + 1]
        following += [indices[each.argval]] if each.opcode in dis.hasjrel + dis.hasjabs else []
        waiting += (new := [one for one in following if one not in seen and one < len(instructions)])
        seen.update(new)
    return False


@functools.cache
def _instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))
