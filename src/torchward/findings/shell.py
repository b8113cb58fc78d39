"""Write commands for the user to paste: for a POSIX shell, or on Windows for PowerShell.

On Windows, a word is quoted so that cmd.exe reads it too, wherever one form serves both.
"""

import re
import shlex
import sys
from collections.abc import Iterable

MASK = "***"
"""What stands for a secret."""

_ON_WINDOWS = sys.platform == "win32"
_POWERSHELL_QUOTES = "'\u2018\u2019\u201a\u201b"


def quote(word: str, *, windows: bool = _ON_WINDOWS) -> str:
    """Quote `word`, so that the shell passes it on as one argument and expands nothing in it."""
    if not windows:
        return shlex.quote(word)
    if re.fullmatch(r"--?[\w-]*|[\w./\\][\w./\\:+-]*", word, re.ASCII):  # PowerShell splits `-a.b` at the dot.
        return word
    if re.search(r'[$`"%!\u201c-\u201e]|\\\Z', word):
        return "'" + "".join(char * 2 if char in _POWERSHELL_QUOTES else char for char in word) + "'"
    return f'"{word}"'


def shell_path(path: str, *, windows: bool = _ON_WINDOWS) -> str:
    """Quote `path`, so that it is one word and is never read as an option."""
    return quote(f"./{path}" if path.startswith("-") else path, windows=windows)


def command_line(words: Iterable[str], *, windows: bool = _ON_WINDOWS) -> str:
    """Join a program and its arguments into one command."""
    line = " ".join(quote(word, windows=windows) for word in words)
    return f"& {line}" if windows and line.startswith(("'", '"')) else line
