"""Mask passwords, tokens and keys in text that users attach to tickets: records, reports and explanations.

A secret is recognised in three ways: by its name (`names.py` judges a name, `assignments.py` finds its value), by its
shape (`shapes.py`), or by being the value of a secret option or environment variable of the run.

Every pattern either consumes what it scans or looks a bounded distance ahead, so the time is linear in the text.
"""

import json
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate
from urllib.parse import quote, quote_plus, unquote

from torchward.findings import Finding
from torchward.findings.shell import MASK as MASK
from torchward.findings.shell import command_line as command_line
from torchward.record.masking.assignments import assigned_secrets, secret_arguments
from torchward.record.masking.names import is_secret, kind_of_name
from torchward.record.masking.shapes import shaped_secrets

# A short known value also occurs by chance, inside words and numbers. So it is masked only as a whole word, and the
# shortest ones only if they are neither a plain word nor a number.
_MASKED_ANYWHERE = 8
_MASKED_AS_WORD = re.compile(r".{6,}|(?![A-Za-z]+$|[\d.]+$).{4,}")

_BEFORE_PASSWORD = re.compile(r"(?:--[\w-]+=)?[\w.@-]*:(?://)?|-p|")  # As in `-u bob:X`, `-pX` or `-p X`.


class Masker:
    """Masks the secrets of one run.

    Attributes:
        command: The run's command line, masked.
    """

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        starts = _secret_offsets(command)
        secrets = {command[index][start:] for index, start in starts.items()}
        secrets.update(value for name, value in environ.items() if is_secret(kind_of_name(name), value))
        for text in (*command, *environ.values(), f"--notify {environ.get('TORCHWARD_NOTIFY', '')}"):
            secrets.update(text[start:end] for start, end in _secret_spans(text))
        self._known = [_pattern_of(form) for form in _printed_forms(secrets) if _MASKED_AS_WORD.match(form)]
        self.command = [
            self.mask(argument[: starts[index]]) + MASK if index in starts else self.mask(argument)
            for index, argument in enumerate(command)
        ]

    def mask(self, text: str) -> str:
        """Replace each secret in `text` with `***`. The number of lines stays the same."""
        known = (match.span() for pattern in self._known for match in pattern.finditer(text))
        parts: list[str] = []
        position = 0
        for start, end in _merged([*known, *_secret_spans(text)]):
            parts += [text[position:start], re.sub(r".+", MASK, text[start:end])]
            position = end
        return "".join(parts) + text[position:]


def mask_text(text: str) -> str:
    """Mask the secrets in `text`, including the values of this process's secret environment variables."""
    return _masker_for(tuple(os.environ.items())).mask(text)


def mask_finding(finding: Finding) -> Finding:
    """Apply `mask_text` to every text in `finding`."""
    mask = _masker_for(tuple(os.environ.items())).mask
    return replace(
        finding,
        summary=mask(finding.summary),
        details=tuple(map(mask, finding.details)),
        evidence=tuple(replace(item, source=mask(item.source), text=mask(item.text)) for item in finding.evidence),
        fixes=tuple(replace(f, text=mask(f.text), command=f.command and mask(f.command)) for f in finding.fixes),
    )


@lru_cache(maxsize=1)
def _masker_for(environ: tuple[tuple[str, str], ...]) -> Masker:
    return Masker((), dict(environ))


def _secret_spans(text: str) -> list[tuple[int, int]]:
    return [*assigned_secrets(text), *shaped_secrets(text)]


def _merged(spans: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _secret_offsets(command: Sequence[str]) -> dict[int, int]:
    """Map the index of each argument that ends in a secret to the offset at which the secret starts.

    The shell has already split the arguments, so spaces and quotes inside one are part of the secret.
    """
    words = [re.sub(r"""[\s"'\\]""", "\0", argument) for argument in command]
    offsets = [0, *accumulate(len(word) + 1 for word in words)]
    starts = dict(secret_arguments(command))
    for start, end in shaped_secrets(" ".join(words)):
        index = bisect_right(offsets, start) - 1
        start -= offsets[index]
        if end + 1 == offsets[index + 1] and _BEFORE_PASSWORD.fullmatch(words[index], 0, start):
            starts.setdefault(index, start)
    return starts


def _printed_forms(secrets: Iterable[str]) -> set[str]:
    """List the ways in which a job may print the secrets: whole or in part, escaped or URL-encoded."""
    forms = set()
    for secret in secrets:
        raw = secret.encode(errors="replace")
        forms |= {secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1]}
        forms |= {quote(raw, safe=""), quote_plus(raw), unquote(secret)}
        # The second half of `bob:PASSWORD` or `Bearer TOKEN`, and the lines of a key.
        forms.update(re.findall(r"^(?:[\w.@-]+:(?!//)|(?i:bearer|basic|token) )(.+)", secret))
        forms.update(part for part in secret.split() if re.search(r"\d", part) and re.search("[A-Za-z]", part))
    return forms


def _pattern_of(secret: str) -> re.Pattern[str]:
    escaped = re.escape(secret)
    return re.compile(escaped if len(secret) >= _MASKED_ANYWHERE else rf"(?<!\w)(?<!\d\.){escaped}(?!\w)")
