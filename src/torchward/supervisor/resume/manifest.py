"""`torchward-run.json` in the folder of `--resume`: which command the snapshots belong to, and whether it has finished.

This is a stored format: old files must always open.
"""

import difflib
import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields

from torchward.record.masking import MASK, Masker, command_line
from torchward.record.placement import without_placement
from torchward.storage import buckets, locations, remote
from torchward.storage.files.commit import commit

NAME = "torchward-run.json"
VERSION = 1

_DIGEST_ROUNDS = 200_000
_LARGEST_FILE = 16 << 20


@dataclass(frozen=True)
class RunManifest:
    """What `run` knows of the job that a folder belongs to.

    Attributes:
        command: The command line, with its secrets and the options that place it on machines masked.
        digest: `SALT:HASH` of the command line with its secrets, if it has any.
        hash_seed: The job's PYTHONHASHSEED.
    """

    command: list[str]
    digest: str | None
    hash_seed: str
    finished: bool = False

    @classmethod
    def of(cls, command: Sequence[str], hash_seed: str) -> "RunManifest":
        words = without_placement(command)
        masked = Masker(words, os.environ).command
        return cls(masked, None if masked == words else _digest(words, os.urandom(16).hex()), hash_seed)

    def is_for(self, command: Sequence[str]) -> bool:
        words = without_placement(command)
        return self.digest == _digest(words, self.digest.partition(":")[0]) if self.digest else self.command == words

    def differences(self, new: "RunManifest") -> list[str]:
        """Describe how the command of `new` differs from this one."""
        if self.command == new.command:
            return [f"a secret differs, shown as {MASK}: {command_line(new.command)}"]
        changes = []
        for kind, start, end, new_start, new_end in difflib.SequenceMatcher(
            None, self.command, new.command, autojunk=False
        ).get_opcodes():
            option = self.command[start - 1 : start] if start and self.command[start - 1].startswith("-") else []
            was, now = self.command[start:end], new.command[new_start:new_end]
            if kind == "replace":
                changes.append(f"{command_line(option + was)} is now {command_line(option + now)}")
            elif kind != "equal":
                changes.append(f"{command_line(was or now)} was {'removed' if was else 'added'}")
        return [*changes, f"the command was: {command_line(self.command)}"]


def read_manifest(folder: str) -> RunManifest | None:
    """Return None if there is none. Raises ValueError if it is damaged or of a later version, and OSError."""
    path = buckets.latest_version(locations.join(folder, NAME))
    try:
        with locations.open_read(path) as file:
            keys = json.loads(file.read(_LARGEST_FILE))
        if keys["version"] == VERSION:
            found = RunManifest(**{field.name: keys[field.name] for field in fields(RunManifest)})
            texts = [*found.command, found.digest or "", found.hash_seed]
            if not all(isinstance(text, str) for text in texts) or not isinstance(found.finished, bool):
                raise TypeError
            return found
    except FileNotFoundError:
        return None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise ValueError(f"{path} is damaged") from None
    raise ValueError(f"{path} was written by a later release of torchward")


def write_manifest(folder: str, manifest: RunManifest) -> None:
    with suppress(ValueError):
        if read_manifest(folder) == manifest:
            return

    def write(path: str) -> None:
        with remote.upload(path) if locations.is_url(path) else commit(path) as file:
            file.write(json.dumps({"version": VERSION, **vars(manifest)}, indent=2).encode() + b"\n")

    buckets.write_version(locations.join(folder, NAME), write)


def _digest(words: Sequence[str], salt: str) -> str:
    """A slow, salted hash, so that a short password cannot be found by trying."""
    digest = hashlib.pbkdf2_hmac("sha256", os.fsencode("\0".join(words)), salt.encode(), _DIGEST_ROUNDS)
    return f"{salt}:{digest.hex()}"
