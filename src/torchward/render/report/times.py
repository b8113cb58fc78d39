"""Formats the times in a report."""

from datetime import datetime, timezone


def local_time(when: float) -> str:
    return f"{datetime.fromtimestamp(when, timezone.utc).astimezone():%Y-%m-%d %H:%M:%S %Z}"


def clock(seconds: float) -> str:
    """`0:07`, `1:02:03`, `3d 04:05:06`."""
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d {hour:02}:{minute:02}:{second:02}"
    return f"{hour}:{minute:02}:{second:02}" if hour else f"{minute}:{second:02}"
