"""Validates the entries that are read from a record. Readers may rely on the keys listed here, and on no others."""

import math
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
    "run": {"command": lambda words: bool(words) and _matches(words, [str]), "directory": _OPTIONAL_TEXT, "host": str},
    "sample": {"gauges": lambda value: isinstance(value, dict) and all(map(_is_reading, value.values()))},
    "attempt-started": {"attempt": int},
    "attempt-ended": {"attempt": int, "exit_code": int},
    "checkpoint": {"path": str, "bytes": _NUMBER, "seconds": _NUMBER, "count": int},
    "save-failed": {"path": str},
    "finding": {"finding": _FINDING},
    "signal": {"name": str},
    "set-aside": {"path": str, "to": str},
    "resume": {"step": _OPTIONAL_INT, "verdict": str, "text": str},
    "progress": {
        **dict.fromkeys(("attempt", "rank", "first_step", "step"), int),
        **dict.fromkeys(("seconds", "earlier_seconds"), _NUMBER),
        "loss": lambda value: value is None or (isinstance(value, float) and math.isfinite(value)),
        "non_finite_since": _OPTIONAL_INT,
    },
    "snapshot": {"step": int, "path": str},
    "loaded": {"path": _OPTIONAL_TEXT},
    "group": {"key": str},
    "requeued": {"job": str, "reason": str},
    "time-limit": {"at": _NUMBER},
    "submitted": {"command": [str], "directory": _OPTIONAL_TEXT},
    "one-output": {},
    "printed": {"text": str},
    "memory": {
        "boot": str,
        "cgroup": str,
        "cgroup_id": int,
        "cgroup_kills": _OPTIONAL_INT,
        "machine_kills": _OPTIONAL_INT,
    },
    "not-started": {"text": str},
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
_SCHEDULED = {
    **dict.fromkeys(("id", "cluster", "node"), str),
    **dict.fromkeys(("restarts", "task", "tasks"), int),
    "step": _OPTIONAL_INT,
}
_INVOCATION = {
    **dict.fromkeys(("executable", "resume", "checkpoint_dir"), _OPTIONAL_TEXT),
    **{key: [str] for key in ("program", "options", "outputs")},
    "variables": lambda value: isinstance(value, dict) and _matches([*value.values()], [str]),
    "scheduled": (_SCHEDULED, type(None)),
}


def is_valid_invocation(invocation: Any) -> bool:
    return _matches(invocation, _INVOCATION)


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
