"""Read the small text files in /proc and /sys. A missing or unreadable file reads as empty."""

import os


def read_text(*parts: str) -> str:
    """Read the file at the joined `parts`, or return "" if that fails."""
    try:
        with open(os.path.join(*parts), "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""


def read_number(*parts: str) -> int | None:
    """Read a file that holds one number. Return None for anything else, such as a cgroup's `max`."""
    text = read_text(*parts).strip()
    return int(text) if text.isdecimal() else None


def read_table(*parts: str) -> dict[str, int]:
    """Read a file of `name 12` or `Name: 12 kB` lines. Sizes are converted to bytes."""
    rows = (line.split() for line in read_text(*parts).split("\n"))
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdecimal()
    }
