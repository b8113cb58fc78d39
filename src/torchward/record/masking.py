"""Keeping tokens, keys and passwords out of a record, which is meant to be attached to tickets.

A secret is known by its name (`--api-key X`, `"password": "X"`), by its shape (`hf_...`), or by being the value of a
secret in the command line or the environment. Each pattern starts at a fixed word, so that the time stays linear.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torchward.findings import Finding

MASK = "***"

_SHORTEST_KNOWN = 8  # A shorter value would also match ordinary words and numbers.
_JUDGED_CHARACTERS = 128  # Of a value.

# A name counts by its last word, so `--tokenizer`, `max_tokens` and `eos_token_id` are not secrets.
_NAME = (
    r"(?=[acklpst])(?P<name>token|secret|pass(?:word|wd|phrase)|(?<=[_.-])pass|(?<![a-z])(?:auth|pat|sig)|credentials?|signature|cookie"
    r"|(?:api|access|secret|private|account|auth|license)[_. -]?key(?:[_-]?id)?|key)"
)
_VALUE = re.compile(r""""([^"\n]{1,4096})"|'([^'\n]{1,4096})'|\\?["']?([^\s"'&\\]+)""")
_NAMED = (
    re.compile(rf"""(?i){_NAME}\\?["']?\]?[ \t]{{0,3}}[=:][ \t]{{0,3}}"""),
    re.compile(rf"""(?i)(?<![\w-])--?[\w.-]{{0,64}}?{_NAME}(?:["'], ?|[ \t]+)(?!["']?-)"""),
)
_FLAG = re.compile(rf"(?i)--?[\w.-]{{0,64}}?{_NAME}=?")
_VARIABLE = re.compile(r"(?i)(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|KEY|CREDENTIALS?|(?<![A-Z])PASS)(?![A-Z])")

_VAGUE_NAMES = frozenset({"key", "auth", "pat", "sig", "signature"})
_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{10})[\w+/=%:-]{16,}")
_SPECIAL_TOKEN = re.compile(r"(?i)(?<![a-z])(?:pad|eos|bos|unk|mask|sep|cls|per|next|last|first|unexpected)[_ /-]$")
_NO_SECRET = re.compile(r"(?i)(?:true|false|none|null|\*\*\*)[,;)}\]]*")

_SHAPED = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|(?:github_pat_|glpat-|wandb_v1_|nvapi-|sk-)[\w-]{20,}"
    r"|xox[a-z]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{30,}|ya29\.[\w.-]{20,}|dapi[0-9a-f]{32}"
    r"|eyJ[\w-]{8,512}\.[\w-]{8,}\.[\w-]*)"
    r"|(?s:-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,20}PRIVATE KEY-----|\Z))"
    r"|(?m:^(?=[^\n]{0,32}[A-Z])[A-Za-z0-9+/]{64,76}$)"  # A line of such a key, whose start has gone by.
)
_INTRODUCED = re.compile(
    r"(?i)(://[^\s/:@]{0,128}:(?=[^\s@]{1,256}@)(?!\d+/)|://(?=[\w-]{20,256}@))[^\s@]+"
    r"|(bearer +(?=\S{8})|authorization[\"']?[=:] *[\"']?(?:(?:basic|bearer|token) +)?"
    r"|wandb login +(?:--relogin +)?(?=[\w-]{16})|hooks\.slack\.com/services/|discord\.com/api/webhooks/)[^\s\"']+"
)


class Masker:
    """Masks the secrets of one run. `command` is its command line, masked."""

    def __init__(self, command: Sequence[str], environ: Mapping[str, str]) -> None:
        flagged = dict(_flagged(command))
        values = {
            *flagged.values(),
            *(value for argument in command for value in _named_values(argument)),
            *(value for name, value in environ.items() if _VARIABLE.search(name) and not os.path.exists(value)),
        }
        self._known = sorted((value for value in values if len(value) >= _SHORTEST_KNOWN), key=len, reverse=True)
        self.command = [
            argument.removesuffix(flagged[index]) + MASK if index in flagged else self.mask(argument)
            for index, argument in enumerate(command)
        ]

    def mask(self, text: str) -> str:
        for value in self._known:
            text = text.replace(value, MASK)
        text = _SHAPED.sub(MASK, text)
        text = _INTRODUCED.sub(lambda match: (match[1] or match[2]) + MASK, text)
        for pattern in _NAMED:
            text = _mask_named(pattern, text)
        return text


def mask_text(text: str) -> str:
    """Mask the secrets in `text`, including the values of this process's secret environment variables."""
    return Masker((), os.environ).mask(text)


def mask_finding(finding: Finding) -> Finding:
    """Apply `mask_text` to every text in `finding`."""
    mask = Masker((), os.environ).mask
    return replace(
        finding,
        summary=mask(finding.summary),
        details=tuple(map(mask, finding.details)),
        evidence=tuple(replace(item, source=mask(item.source), text=mask(item.text)) for item in finding.evidence),
        fixes=tuple(
            replace(fix, text=mask(fix.text), command=fix.command and mask(fix.command)) for fix in finding.fixes
        ),
    )


def _flagged(command: Sequence[str]) -> Iterator[tuple[int, str]]:
    """The values of secret options, each with the index of the argument that ends in it. They may hold spaces."""
    for index, argument in enumerate(command):
        option, equals, value = argument.partition("=")
        if not equals:
            index += 1
            value = command[index] if index < len(command) and not command[index].startswith("--") else ""
        if value and (flag := _FLAG.fullmatch(option)) and _is_secret(flag, value):
            yield index, value


def _named_values(text: str) -> Iterator[str]:
    return (text[start:end] for pattern in _NAMED for start, end in _secret_spans(pattern, text))


def _mask_named(pattern: re.Pattern[str], text: str) -> str:
    parts, position = [], 0
    for start, end in _secret_spans(pattern, text):
        parts += [text[position:start], MASK]
        position = end
    return "".join(parts) + text[position:]


def _secret_spans(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, int]]:
    position = 0
    while match := pattern.search(text, position):
        position = match.end()
        start = _VALUE.match(text, position, position + _JUDGED_CHARACTERS)
        if start and _is_secret(match, start[start.lastindex or 0]) and (value := _VALUE.match(text, position)):
            yield value.span(value.lastindex or 0)
            position = value.end()


def _is_secret(match: re.Match[str], value: str) -> bool:
    name, start = match["name"].lower(), match.start("name")
    if _NO_SECRET.fullmatch(value):
        return False
    if name in _VAGUE_NAMES or (name == "token" and _SPECIAL_TOKEN.search(match.string[max(0, start - 12) : start])):
        return _RANDOM.fullmatch(value.rstrip(",;.)}]")) is not None
    return True
