"""The kernel's small text files. One that is missing or closed to us is simply no fact."""

import os


def read_text(*parts: str) -> str:
    """The text of the file that `parts` name together, or "" if it cannot be read."""
    try:
        with open(os.path.join(*parts), "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""


def read_number(*parts: str) -> int | None:
    """The number that a file holds. None for anything else, such as a cgroup's `max`."""
    text = read_text(*parts).strip()
    return int(text) if text.isdecimal() else None


def read_table(*parts: str) -> dict[str, int]:
    """A file of `name 12` or `Name: 12 kB` lines, with sizes in bytes."""
    rows = (line.split() for line in read_text(*parts).split("\n"))
    return {
        row[0].rstrip(":"): int(row[1]) * (1024 if row[-1] == "kB" else 1)
        for row in rows
        if len(row) > 1 and row[1].isdecimal()
    }
