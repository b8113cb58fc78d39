"""Read the package versions of a Python environment from folder names, without importing or running anything."""

import os
import re
import shutil
import site
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from torchward.host.procfs import read_text

_METADATA = re.compile(r"([A-Za-z0-9_.]+)-(\d[^-]*?)(?:-.*)?\.(?:dist-info|egg-info|egg)")
_RELEASE = re.compile(r"\d+(?:\.\d+)*", re.ASCII)
_LIBRARY = re.compile(r"python(3)\.(\d+)t?", re.ASCII)
_LAUNCHER = re.compile(r"python[\d.]*t?|torchrun|accelerate|deepspeed")


@dataclass(frozen=True)
class Environment:
    """`packages` maps a lower-case name to its version."""

    python: str
    version: tuple[int, ...]
    packages: Mapping[str, str]


def release(version: str) -> tuple[int, ...]:
    """Return the leading numbers of a version: `(1, 23, 0)` for `1.23.0rc1`."""
    match = _RELEASE.match(version)
    return tuple(map(int, match[0].split("."))) if match else ()


def installed(search_path: Iterable[str]) -> dict[str, str]:
    """List the packages on `search_path`. This avoids `importlib.metadata`, whose import would delay `run`."""
    packages: dict[str, str] = {}
    for folder in search_path:
        packages = _installed_in(folder) | packages
    return packages


def environment_of(program: str) -> Environment | None:
    """Find the virtual, conda or pyenv environment of `program`, a Python or a launcher. None if it is unclear."""
    path = shutil.which(program) if _LAUNCHER.fullmatch(os.path.basename(program)) else None
    if path is None:
        return None
    prefix = os.path.realpath(os.path.join(os.path.dirname(path), ".."))
    if prefix == "/usr":  # Each Linux distribution changes the search path.
        return None
    lib = os.path.join(prefix, "lib")
    libraries = {os.path.realpath(os.path.join(lib, name)) for name in _names_in(lib) if _LIBRARY.fullmatch(name)}
    if len(libraries) != 1 or not (match := _LIBRARY.fullmatch(os.path.basename(library := libraries.pop()))):
        return None
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    if "include-system-site-packages = false" not in read_text(prefix, "pyvenv.cfg"):
        search_path.append(os.path.join(site.getuserbase(), "lib", match[0], "site-packages"))
    search_path.append(os.path.join(library, "site-packages"))
    python = os.path.join(os.path.dirname(path), match[0].partition(".")[0])
    return Environment(python, (int(match[1]), int(match[2])), installed(search_path))


def _installed_in(folder: str) -> dict[str, str]:
    if egg := _METADATA.fullmatch(os.path.basename(folder)):
        return {egg[1].lower(): egg[2]}
    found: dict[str, re.Match[str]] = {}
    for match in filter(None, map(_METADATA.fullmatch, _names_in(folder))):
        earlier = found.setdefault(match[1].lower(), match)
        with suppress(OSError):  # pip over conda leaves the old version's metadata behind.
            if earlier is not match and _modified(folder, match[0]) > _modified(folder, earlier[0]):
                found[match[1].lower()] = match
    return {name: match[2] for name, match in found.items()}


def _modified(folder: str, name: str) -> float:
    return os.path.getmtime(os.path.join(folder, name))


def _names_in(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
