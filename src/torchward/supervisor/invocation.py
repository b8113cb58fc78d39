"""How `run` was started, for the first line of its record: to tell which runs are one job, and to start it again."""

import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from torchward.host.scheduled_job import scheduled_job
from torchward.record.masking import MASK, Masker
from torchward.storage.locations import is_url
from torchward.supervisor.options import RunOptions

# Variables that are usually set for one command only. A scheduler sets the second kind anew at each start.
_OF_THE_COMMAND = re.compile(r"TORCHWARD_\w+|PYTHONPATH")
_OF_THE_PLACE = re.compile(r"CUDA_VISIBLE_DEVICES|MASTER_(?:ADDR|PORT)|WORLD_SIZE|(?:NODE_|LOCAL_)?RANK")
_OUTPUTS = ("/proc/self/fd/1", "/proc/self/fd/2")


def describe(options: RunOptions, masker: Masker) -> dict[str, Any]:
    """Return the keys that docs/report.md lists. `masker` is the one for all of `run`'s arguments."""
    job = scheduled_job()
    variables = {
        name: masker.mask(value)
        for name, value in os.environ.items()
        if _OF_THE_COMMAND.fullmatch(name) or (not job and _OF_THE_PLACE.fullmatch(name))
    }
    as_module = os.path.basename(sys.argv[0]) != "torchward"
    keys = {
        "program": [sys.executable, "-m", "torchward"] if as_module else [os.path.abspath(sys.argv[0])],
        "options": masker.command[: -len(options.command)],
        "variables": {name: MASK if MASK in value else value for name, value in variables.items()},
        "executable": shutil.which(options.command[0]),
        "outputs": [
            masker.mask(path) for path in dict.fromkeys(map(os.path.realpath, _OUTPUTS)) if os.path.isfile(path)
        ],
        "scheduled": job and asdict(job),
    }
    for name, folder in (("resume", options.resume), ("checkpoint_dir", options.checkpoint_dir)):
        keys[name] = None
        with suppress(OSError):  # The working folder may have been deleted.
            keys[name] = folder and masker.mask(folder.rstrip("/") if is_url(folder) else os.path.realpath(folder))
    return keys
