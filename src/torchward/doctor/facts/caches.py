"""The folders in which torch and its packages keep compiled kernels and downloads."""

import getpass
import os
import tempfile
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from torchward.doctor.facts.folder import FolderFacts
from torchward.doctor.facts.machine import try_writing_with_timeout


@dataclass(frozen=True)
class Cache:
    """`variable` moves the cache. A `compiled` one holds libraries that are written and then loaded."""

    variable: str
    compiled: bool
    folder: FolderFacts


def find_caches(packages: Collection[str], environ: Mapping[str, str]) -> tuple[Cache, ...]:
    """Try a write in each cache that the installed `packages` use."""
    home = environ.get("XDG_CACHE_HOME") or "~/.cache"
    defaults = {"TORCH_EXTENSIONS_DIR": f"{home}/torch_extensions", "TORCH_HOME": f"{home}/torch"}
    with suppress(OSError, KeyError):  # No usable TMPDIR, which has its own check, or a user with no name.
        defaults["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"
    if "triton" in packages:
        defaults["TRITON_CACHE_DIR"] = f"{environ.get('TRITON_HOME') or '~'}/.triton/cache"
    if "huggingface_hub" in packages:
        defaults["HF_HOME"] = f"{home}/huggingface"
    caches = []
    for variable, default in defaults.items():
        with suppress(OSError):
            folder = try_writing_with_timeout(os.path.expanduser(environ.get(variable) or default))
            caches.append(Cache(variable, variable.endswith("_DIR"), folder))
    return tuple(caches)
