"""Parse and format sizes, durations and counts."""

import re

from torchward.findings.patterns import lazy_compile

_QUANTITY = lazy_compile(r"\s*(\d{1,24}(?:\.\d*)?|\.\d+)\s*([a-z]*)\s*", re.ASCII | re.IGNORECASE)
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", start=1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}


def _parse(text: str, units: dict[str, int], expected: str) -> float:
    match = _QUANTITY.fullmatch(text)
    if match is None or match[2].lower() not in units:
        raise ValueError(f"{text!r} is not {expected}")
    return float(match[1]) * units[match[2].lower()]


def parse_size(text: str) -> int:
    """Return the bytes in a size such as `20GB` or `512MiB`. Raises ValueError."""
    return round(_parse(text, _BYTES, "a size, such as 20GB or 512MiB"))


def parse_time(text: str) -> float:
    """Return the seconds in a duration such as `90s`, `30m` or `2h`. Raises ValueError."""
    return _parse(text, _SECONDS, "a time, such as 90s, 30m or 2h")


def format_size(size: float) -> str:
    """Format bytes in decimal units, such as `312 MB` or `1.4 GB`."""
    if abs(size) < 1000:
        return count(round(size), "byte")
    for unit in ("kB", "MB", "GB", "TB", "PB", "EB"):
        size /= 1000
        if abs(size) < 999.5 or unit == "EB":
            break
    return f"{size:.1f} {unit}" if abs(size) < 99.95 else f"{size:.0f} {unit}"


def format_time(seconds: float) -> str:
    """Format a duration, such as `0.4 seconds`, `45 seconds` or `2 hours`."""
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return count(round(seconds / length), unit)
    return count(round(seconds), "second") if seconds >= 0.95 else f"{seconds:.1f} seconds"


def count(number: int, noun: str) -> str:
    """Format a number with its noun, such as `1 tensor` or `20,000 tensors`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
