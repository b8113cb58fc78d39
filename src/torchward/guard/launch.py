"""Getting the guard into a job that `run` is about to start, and knowing when that cannot work."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence

from torchward.guard.settings import Settings

BOOT_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")

_PYTHON = re.compile(r"(python|pypy)[\d.]*[dtw]?(\.exe)?", re.IGNORECASE)
_SKIPS_THE_BOOT = {"I": "ignores PYTHONPATH", "E": "ignores PYTHONPATH", "S": "skips sitecustomize"}
_SHEBANG_LIMIT = 256


def job_environment(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` with the variables that make every Python process load the guard."""
    own = settings.to_environment()
    others = environ["PYTHONPATH"].split(os.pathsep) if environ.get("PYTHONPATH") else []
    return {
        **{name: value for name, value in environ.items() if name not in own},
        **{name: value for name, value in own.items() if value},
        "PYTHONPATH": os.pathsep.join([BOOT_FOLDER, *(entry for entry in others if entry != BOOT_FOLDER)]),
    }


def unprotected(command: Sequence[str]) -> str | None:
    """Return a sentence that says why the guard will not load in `command`, if its arguments show that."""
    if not command:
        return None
    words = [*_shebang(command[0]), *command]
    start = next((n for n, word in enumerate(words) if _PYTHON.fullmatch(os.path.basename(word))), None)
    if start is None:
        return None
    if any(word.startswith("PYTHONPATH=") and BOOT_FOLDER not in word for word in words[:start]):
        return "This job is not protected: its command replaces PYTHONPATH. Set that before `torchward run` instead."
    for flag in _flags(words[start + 1 :]):
        if flag in _SKIPS_THE_BOOT:
            return (
                f"This job is not protected: `python -{flag}` {_SKIPS_THE_BOOT[flag]}, which is how the guard gets in. "
                f"Drop -{flag}, or call torchward.protect() in the script."
            )
    return None


def _flags(arguments: Sequence[str]) -> list[str]:
    """Return the interpreter's own one-letter options, which end at the script, `-c` or `-m`."""
    flags: list[str] = []
    remaining = iter(arguments)
    for word in remaining:
        if word == "--check-hash-based-pycs":
            next(remaining, None)
            continue
        if not word.startswith("-") or word in ("-", "--"):
            break
        for position, letter in enumerate(word[1:], start=2):
            if letter in "cm-":
                return flags
            if letter in "WX":
                if position == len(word):
                    next(remaining, None)
                break
            flags.append(letter)
    return flags


def _shebang(program: str) -> list[str]:
    path = shutil.which(program)
    try:
        with open(path or os.devnull, "rb") as file:
            line = file.readline(_SHEBANG_LIMIT)
    except OSError:
        return []
    return os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []
