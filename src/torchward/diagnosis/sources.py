"""The logs that a user names: files, folders of them, and standard input."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import IO

import webencodings

from torchward.diagnosis.events import Log
from torchward.diagnosis.reader import LogReader

_CHUNK = 1 << 18
_SAMPLE = 1 << 13
_CONTROLS = re.compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_BINARY_SHARE = 0.03
_FEWEST_CONTROLS = 8

_LOG_NAME = re.compile(
    r"\.(?:log|out|err|txt|[oe]\d+)(?:\.\d+)?$|^(?:std(?:out|err)|error\.json)$|log[^.]*(?:\.\d+)?$", re.I
)
_RANK_IN_PATH = re.compile(
    r"(?:rank|worker(?:log)?|proc)[-_.]?(\d{1,6})(?!\d)|attempt_\d+[/\\](\d{1,6})[/\\]", re.IGNORECASE
)


class NotALog(Exception):
    """What was given holds no text. The message completes a sentence that starts with its name."""


def logs_in(folder: str) -> Iterator[str]:
    """The files under `folder` that are named as logs are, in the order of the numbers in their names."""

    def fail(error: OSError) -> None:
        if error.filename == folder:
            raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted((name for name in folders if not _is_installed(parent, name)), key=_natural)
        paths = (os.path.join(parent, name) for name in sorted(names, key=_natural) if _LOG_NAME.search(name))
        yield from filter(os.path.isfile, paths)


def _is_installed(parent: str, name: str) -> bool:
    return name.startswith(".") or os.path.exists(os.path.join(parent, name, "pyvenv.cfg"))


def _natural(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def read_log(stream: IO[bytes], name: str, on_read: Callable[[int], None]) -> Log:
    """Read a log to its end. Lines that name no rank get the one in the file's name, if it has one."""
    data = stream.read(_CHUNK)
    _require_text(data)
    reader = LogReader(name)
    while data:
        reader.feed(data)
        on_read(len(data))
        data = stream.read(_CHUNK) if len(data) == _CHUNK else b""  # A terminal reports its end only once.
    log = reader.close()
    if ranks := _RANK_IN_PATH.findall(name):
        rank = int("".join(ranks[-1]))
        log = replace(log, events=tuple(replace(e, rank=rank) if e.rank is None else e for e in log.events))
    return log


def _require_text(start: bytes) -> None:
    text = webencodings.decode(start, "utf-8")[0]
    if not text.strip() and len(start) < _CHUNK:
        raise NotALog("is empty")
    sample = text.replace("\0", "")[:_SAMPLE]
    controls = len(_CONTROLS.findall(sample))
    if controls >= max(_FEWEST_CONTROLS, _BINARY_SHARE * len(sample)) or not (sample or len(start) == _CHUNK):
        raise NotALog("is binary, not a log; to verify a checkpoint, use `torchward check`")
