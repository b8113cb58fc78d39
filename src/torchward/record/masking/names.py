"""Decide from a name, such as `--db-pwd` or `eos_token`, and from its value whether the value is a secret."""

import re
from enum import Enum, auto
from functools import lru_cache

from torchward.findings.patterns import lazy_compile

JUDGED_CHARACTERS = 200
"""Only the start of a value is judged, so that many names on one long line cost linear time."""


class SecretKind(Enum):
    PASSWORD = auto()
    """Any value is secret, and it may contain spaces."""
    SHORT_PASSWORD = auto()
    """Like PASSWORD, except for small numbers and paths, as in `pass=2`, `pwd=/home/ada` and `secret_loss=0.3`."""
    HEADER = auto()
    """The rest of the line is secret."""
    TOKEN = auto()
    """The value is one word. It is secret unless it is a small number, a path or a tokenizer's special token."""
    AMBIGUOUS = auto()
    """The name has ordinary uses too, so the value is secret only if it looks random."""


_WORD = lazy_compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")

# The first rule that matches decides. A rule sees the name's words in lower case, each with a space on both sides.
_RULES = [
    (lazy_compile(pattern), kind)
    for pattern, kind in (
        (r"(?:access ?key|secret) id $", SecretKind.TOKEN),
        # The name of something that only describes or locates a secret.
        (
            r" (?:file(?:name)?|path|dir|folder|name|env|var|type|len(?:gth)?|size|count|ids?|stdin|prompt|sock|ref"
            r"|host|port|user(?:name)?|namespace|project|region|version"
            r"|arn|mode|method|policy|provider|required|enabled|timeout|ttl|expir\w+|error|exception|warning|py) $"
            r"| (?:public|cache|hash|commit|idempotency) key $|^ (?:old ?pwd) $",
            None,
        ),
        # Machine learning's own tokens, passes and keys.
        (
            r" (?:pad|eos|bos|eot|eod|unk|mask|sep|cls|per|next|last|first|start|end|stop|special|new|max|min|num|n"
            r"|image|video|audio|class|instance|placeholder|unexpected|unknown|current|target) token $"
            r"| (?:forward|backward|fwd|bwd|first|second|single|multi|one|two|per|low|high|band|eval|grad|graph) pass $"
            r"| (?:label|text|image|input|output|target|metric|sort|state|dict|model|data|column|primary|object) key $",
            SecretKind.AMBIGUOUS,
        ),
        (
            r"pass ?(?:words?|wd|phrase|code) |secret(?: key)? $"
            r"|(?:db|database|sql|pg|postgres|redis|mongo|ssh|ftp|smtp|mail|proxy|login|user|admin|root|store|key"
            r"|require) ?(?:pass|pwd|pw) $",
            SecretKind.PASSWORD,
        ),
        (r" (?:pass|pwd|pw) $| secret (?!key |access )", SecretKind.SHORT_PASSWORD),
        (r" (?:cookies?|authorization)(?: header)? $", SecretKind.HEADER),
        (
            r"token(?: (?:value|str|string|b|base))? $| (?:api|access|auth|hf|hub|github|refresh) tokens? "
            r"|(?:api|access|secret|private|account|auth|licen[cs]e|encryption|signing|master|app|client|subscription"
            r"|storage|shared|service|session|wandb|openai|anthropic|comet|kaggle|aws|azure|hf) ?keys? "
            r"| (?:credentials?|creds|secrets|o?auth|bearer|jwt|psk|(?:git\w*|gh|azure|devops) pat) $"
            r"|(?:web ?hook|(?:slack|discord|teams) hook)(?: ur[li])? $| hook ur[li] $",
            SecretKind.TOKEN,
        ),
        (r" (?:token|key|auth|credentials?) | (?:pat|sig|signature|sas|session|sessionid|sid) $", SecretKind.AMBIGUOUS),
    )
]
_KEY_VARIABLE = lazy_compile(r"[A-Z\d_]+_(?:KEY|PAT)")
_ORDINARY_KEY = _RULES[2][0]

# A placeholder, a constant, or source code that fetches the secret from elsewhere.
_NO_VALUE = lazy_compile(
    r"(?i:true|false|none|null|nil|yes|no|on|off|str|bool|<?(?:redacted|hidden|not set|unset)>?)(?:`\W*)?|\W{0,3}|\*+"
    r"|\w*[(\[{]\*\*\*(?:[)\]}].*)?"
    r"|\$\{[\w.:]+\}?|\$[A-Z]+_[A-Z_]+|\$\([a-z]+(?: .*)?|(?:Optional|Union)\[.*"
    r"|(?:self|args|cfg|config|os|kwargs|settings|getpass)(?:\.[a-z_]+|(?=\[))[A-Za-z_.]*(?:[(\[].*)?"
)
_NUMBER_OR_PATH = lazy_compile(
    r"-?\d{1,5}(?:\.\d+)?(?:e-?\d+)?(?: ?(?:[mun]?s|%)(?: .*)?)?"
    r"|(?:~|\.\.?|[A-Z]:|/[\w.-]+)[/\\][\w./\\ @-]*|/[a-z\d_-]+"
    r"|[\w./-]+\.(?:json|ya?ml|txt|pem|key|env|ini|toml|cfg|py)"
)
_NOT_A_TOKEN = lazy_compile(
    r"<[^<>]*>|\[[A-Z_]+\]?|\{\w+\}?|[a-z_][a-z_.]*[(\[][^\"']*|torch\..*|(?:\w+_)?(?:token|key|auth|credentials)"
    r"|copying"  # "size mismatch for dist_token: copying a param"
    r"|(?i:basic|bearer|digest|oauth2?|kerberos|ldap|iam|default|anonymous|disabled|enabled|required|auto)"
)
_HEXADECIMAL = lazy_compile(r"(?i)(?=.*\d)(?=.*[a-f])[\da-f-]{16,}")
_LONG_WORD_WITH_DIGITS = lazy_compile(r"(?=.*\d)(?=.*[A-Za-z])[A-Za-z\d+=]{16,}")


@lru_cache(maxsize=4096)
def kind_of_name(name: str) -> SecretKind | None:
    """Return the kind of secret that an option, variable, key or header called `name` holds, if any."""
    words = f" {' '.join(word.lower() for word in _WORD.findall(name) if not word.isdigit())} "
    kind = next((kind for rule, kind in _RULES if rule.search(words)), None)
    if kind is SecretKind.AMBIGUOUS and _KEY_VARIABLE.fullmatch(name) and not _ORDINARY_KEY.search(words):
        return SecretKind.TOKEN
    return kind


def is_secret(kind: SecretKind | None, value: str) -> bool:
    """Decide whether `value` is a secret, given the kind of its name."""
    value = value[:JUDGED_CHARACTERS]
    if kind is None or _NO_VALUE.fullmatch(value):
        return False
    if kind in (SecretKind.PASSWORD, SecretKind.HEADER) or _looks_random(value):
        return True
    if kind is SecretKind.AMBIGUOUS or _NUMBER_OR_PATH.fullmatch(value):
        return False
    return kind is SecretKind.SHORT_PASSWORD or not _NOT_A_TOKEN.fullmatch(value)


def _looks_random(value: str) -> bool:
    """Tell generated keys from identifiers, state-dict keys and paths, which consist of words."""
    if _HEXADECIMAL.fullmatch(value) or _LONG_WORD_WITH_DIGITS.fullmatch(value):
        return True
    if len(value) < 12 or re.search(r"[\s(]|\.[a-z]|^/[a-z]+/", value):
        return False
    return any(len(_WORD.findall(run)) >= max(4, len(run) / 3.5) for run in re.findall(r"[A-Za-z\d]{8,}", value))
