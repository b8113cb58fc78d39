"""Reading and writing the variables of a running function or a suspended generator."""

import ctypes
import inspect
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

_NUMBERS = frozenset({bool, int, float, type(None)})
_HAS_PROXY = sys.version_info >= (3, 13)  # Before PEP 667, `f_locals` is a copy that the frame keeps.


def is_function(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def read(frame: FrameType) -> dict[str, Any]:
    variables = frame.f_locals
    copy = dict(variables)
    _release(frame, variables)
    return copy


def numbers(frame: FrameType) -> dict[str, Any]:
    return {
        name: value
        for name, value in (read(frame) if is_function(frame) else frame.f_locals).items()
        if type(value) in _NUMBERS
    }


def write(frame: FrameType, values: Mapping[str, Any]) -> None:
    variables = frame.f_locals
    variables.update(values)
    if not _HAS_PROXY and is_function(frame):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        _release(frame, variables)


def _release(frame: FrameType, variables: dict[str, Any]) -> None:
    """Empty the frame's copy, which would keep tensors alive after `del`, unless the script holds it as `locals()`."""
    held_by_us = 4 if sys.version_info >= (3, 11) else 5  # The frame, our callers and the argument of `getrefcount`.
    if not _HAS_PROXY and is_function(frame) and frame.f_trace is None and sys.getrefcount(variables) <= held_by_us:
        variables.clear()
