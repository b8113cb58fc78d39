"""Validates the entries that are read from a record. Readers may rely on the keys listed here, and on no others."""

from typing import Any

_LATEST_TIME = 10**11
_LARGEST_NUMBER = 2**70

# A shape is a type, a tuple of alternatives, a list of one shape, a dict of required keys, or a predicate.
_NUMBER = (int, float)
_OPTIONAL_INT, _OPTIONAL_TEXT = (int, type(None)), (str, type(None))
_FINDING = {
    "cause": str,
    "confidence": lambda value: value in ("certain", "likely", "possible"),
    "severity": lambda value: value in ("error", "warning"),
    "summary": str,
    "details": [str],
    "evidence": [{"source": str, "text": str, "line": _OPTIONAL_INT, "rank": _OPTIONAL_INT}],
    "fixes": [{"text": str, "command": _OPTIONAL_TEXT}],
}
_FRAME = {"path": str, "line": _OPTIONAL_INT, "function": str, "source": str}
_EXCEPTION = {"text": str, "frame": (_FRAME, type(None))}
_SHAPES: dict[str, dict[str, Any]] = {
    "run": {"command": [str], "directory": _OPTIONAL_TEXT, "host": str},
    "sample": {"gauges": lambda value: isinstance(value, dict) and all(map(_is_reading, value.values()))},
    "attempt-started": {"attempt": int},
    "attempt-ended": {"attempt": int, "exit_code": int},
    "checkpoint": {"path": str, "bytes": _NUMBER, "seconds": _NUMBER, "count": int},
    "save-failed": {"path": str},
    "finding": {"finding": _FINDING},
    "signal": {"name": str},
    "set-aside": {"path": str, "to": str},
    "resume": {"step": _OPTIONAL_INT, "verdict": str, "text": str},
    "stacks": {"text": str},
    "log": {"text": str},
    "stdout": {"text": str},
    "finished": {
        "report": {
            "exit_code": int,
            "findings": [_FINDING],
            "exception": (_EXCEPTION, type(None)),
            "attempts": [{"attempt": int, "findings": [_FINDING]}],
        }
    },
}


def is_valid(entry: Any) -> bool:
    """Whether `entry` is of a known kind and has all the keys of that kind."""
    if not _matches(entry, {"kind": str, "time": _NUMBER}) or not 0 <= entry["time"] < _LATEST_TIME:
        return False
    return entry["kind"] in _SHAPES and _matches(entry, _SHAPES[entry["kind"]])


def _is_reading(value: Any) -> bool:
    return _matches(value, [_NUMBER]) and len(value) == 2 and value[0] >= 0 and value[1] >= 1


def _matches(value: Any, shape: Any) -> bool:
    if isinstance(shape, dict):
        return isinstance(value, dict) and all(
            key in value and _matches(value[key], inner) for key, inner in shape.items()
        )
    if isinstance(shape, list):
        return isinstance(value, list) and all(_matches(item, shape[0]) for item in value)
    if isinstance(shape, tuple):
        return any(_matches(value, alternative) for alternative in shape)
    if isinstance(shape, type):
        return isinstance(value, shape) and not (isinstance(value, _NUMBER) and not abs(value) < _LARGEST_NUMBER)
    return bool(shape(value))
