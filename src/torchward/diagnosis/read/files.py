"""Find the log files in a folder, and read a file after checking that it is text."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import webencodings

from torchward.findings.patterns import lazy_compile
from torchward.findings.text import natural_key

_CHUNK = 1 << 18
_SAMPLE = 1 << 13
_CONTROLS = lazy_compile("[\x01-\x06\x0e-\x1a\x1c-\x1f]")
_BINARY_SHARE = 0.03
_FEWEST_CONTROLS = 8
_ZIP_MAGIC = b"PK\x03\x04"  # A checkpoint of small or constant values has few control characters.

LOG_NAME = lazy_compile(
    r"\.(?:log|out|err|txt|[oe]\d+)(?:\.\d+)?$|^(?:std(?:out|err)|error\.json)$|log[^.]*(?:\.\d+)?$", re.I
)
_RANK_IN_PATH = lazy_compile(
    r"(?:rank|worker(?:log)?|proc)[-_.]?(\d{1,6})(?!\d)|attempt_\d+[/\\](\d{1,6})[/\\]", re.IGNORECASE
)
_DUMP_NAME = lazy_compile(r"(?:\d|\d\.(?:json|pkl|pickle)|(?:trace|dump|record).*\.(?:json|pkl|pickle))$")
_DUMP_START = lazy_compile(r'(?:\x80[\x02-\x05].*?|\{.*?(?<!\\)")(?:pg_config|profiling_name)', re.DOTALL)

NO_LOG_IN_FOLDER = "holds no log (*.log, *.out, *.err, *.txt, stdout or stderr) with any text"


class NotALogError(ValueError):
    """The input is empty or binary."""


def logs_in(folder: str) -> Iterator[str]:
    """Yield the logs (by their names) and flight-recorder dumps under `folder`, with `rank2` before `rank10`."""

    def fail(error: OSError) -> None:
        if error.filename == folder:
            raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted((name for name in folders if not _is_hidden_or_venv(parent, name)), key=natural_key)
        paths = (os.path.join(parent, name) for name in sorted(names, key=natural_key))
        yield from filter(_is_log_or_dump, paths)


def _is_log_or_dump(path: str) -> bool:
    name = os.path.basename(path)
    if LOG_NAME.search(name):
        return os.path.isfile(path)
    if _DUMP_NAME.search(name) and os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return is_dump(file.read(_SAMPLE))
    return False


def is_dump(start: bytes) -> bool:
    """Whether a file that starts so is a dump of torch's flight recorder, as a pickle or as JSON."""
    return start.startswith((b"\x80", b"{")) and bool(_DUMP_START.match(start[:_SAMPLE].decode("latin-1")))


def _is_hidden_or_venv(parent: str, name: str) -> bool:
    return name.startswith(".") or os.path.exists(os.path.join(parent, name, "pyvenv.cfg"))


def read_chunks(stream: IO[bytes], name: str) -> Iterator[bytes]:
    """Yield a stream's bytes in chunks. Raises NotALogError if it is empty or binary."""
    data = stream.read(_CHUNK)
    if not is_dump(data):
        _require_text(data, name)
    while data:
        yield data
        data = stream.read(_CHUNK) if len(data) == _CHUNK else b""  # A terminal reports end of file only once.


def rank_in_path(path: str) -> int | None:
    """Return the rank in a name such as `rank3.log`, or torchrun's `attempt_0/3/stderr.log`."""
    ranks = _RANK_IN_PATH.findall(path)
    return int("".join(ranks[-1])) if ranks else None


def _require_text(start: bytes, name: str) -> None:
    text = webencodings.decode(start, "utf-8")[0]
    if not text.strip() and len(start) < _CHUNK:
        raise NotALogError(f"{name} is empty")
    sample = text.replace("\0", "")[:_SAMPLE]
    controls = len(_CONTROLS.findall(sample))
    is_binary = start.startswith(_ZIP_MAGIC) or controls >= max(_FEWEST_CONTROLS, _BINARY_SHARE * len(sample))
    if is_binary or not (sample or len(start) == _CHUNK):
        raise NotALogError(f"{name} is binary, not a log; to verify a checkpoint, use `torchward check`")
