"""Find secrets that need no name: tokens with a known prefix, private keys, and credentials in URLs and commands."""

import re
from collections.abc import Iterator

from torchward.findings.patterns import lazy_compile

_TOKENS = (
    r"(?:hf_|api_org_|gh[pousr]_|gsk_|r8_|npm_|rpa_|xai-|pplx-|[sr]k_(?:live|test)_|whsec_|do[por]_v1_)[A-Za-z\d]{20,}",
    r"(?:github_pat_|gl(?:pat|rt|dt|ptt)-|wandb_v1_|nvapi-|sk-|dckr_pat_|lsv2_|pypi-AgE|GOCSPX-|AIza|tskey-)[\w-]{20,}",
    r"(?:xox[a-z]|xapp)-[\w-]{10,}",
    r"(?:AKIA|ASIA)[A-Z\d]{16}(?:[:, ][A-Za-z\d/+]{40})?",  # An AWS key's id, perhaps followed by the key.
    r"(?:ya29|hvs)\.[\w.-]{20,}|SG\.[\w-]{22}\.[\w-]{20,}|dapi[\da-f]{32}",
    r"eyJ[\w-]{12,}={0,2}(?:\.[\w-]+){0,4}",  # JSON in base64, as in a JWT.
    r"(?:bot)?\d{8,10}:AA[\w-]{30,}",  # Telegram.
)
_ARGUMENT = r"""(?:"([^"\n]+)|'([^'\n]+)|(?!-)([^\s"']+))"""
_SAME_COMMAND = r"\b[^\n;|&]{0,200}?"
_BASE64 = r"[A-Za-z\d+/]"

# The last group that matched is the secret.
_PATTERNS = [
    lazy_compile(pattern, re.MULTILINE)
    for pattern in (
        rf"(?:(?<![A-Za-z\d])|(?<=\\n)|(?<=%3D|%20))({'|'.join(_TOKENS)})",
        r"(?i:bearer)(?: +|%20)(?![a-z]{1,15}\b(?![\w.~+/=-]\w))([\w.~+/=-]{6,})",
        # A private key; then the lines of one whose first line is not in this text.
        r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY[A-Z ]{0,6}-----"
        rf"(?:(?:(?!-----)[\s\S])*-----END [A-Z ]{{0,40}}-----|(?:(?:\s|\\n)+{_BASE64}{{16,}}=*)*))",
        rf"(?<!\S)(?=\S{{0,32}}[A-Z])(?=\S{{0,32}}[a-z])(?=\S{{0,63}}[\d+])({_BASE64}{{64,76}})$",
        rf"(?<!\S)({_BASE64}{{1,76}}={{0,2}})\n.{{0,80}}-----END [A-Z ]{{0,20}}PRIVATE KEY",
        # A URL's password may contain `@` and `/`. It ends at the first `@` that is followed by a plausible host.
        r"""://[^\s/:\["']{0,128}:(?!\d{1,5}[/?,"'])((?:(?!://)\S)+?)@(?!sha256:)"""
        r"""(?=[\w-]+(?:[.:][\w-]+)+/|[^@\s]{0,256}?(?:\s|$|["'][,)\]}]|://)|[^@\s]{256})""",
        r"://([\w-]{20,})(?::[\w-]{0,20})?@",  # A token in place of the user's name.
        r"(?<![\w:/.-])\w{1,64}:([^\s:/]{1,128})@(?:tcp\(|[\w.-]{1,128}:\d{2,5}\b)",  # The same without a scheme.
        r"jdbc:oracle:\w{1,8}:\w{1,64}/([^\s@]{1,128})@",
        # Whoever has a webhook's URL can post to it.
        r"(?:\bhooks\.[\w.-]{1,64}/(?:services/)?|\bhc-ping\.com/|\bntfy\.sh/|ifttt\.com/trigger/|/bot/v2/hook/"
        r"""|://[\w.:-]{1,128}(?:/api(?:/v\d+)?)?/(?:webhook\w{0,3}|hooks)/)([^\s"']*[^\s"',.;:)])""",
        # The URL of `--notify`, which may have a token in any of its parts.
        r"""(?:--notify|TORCHWARD_NOTIFY)["']?[ =:,]{1,3}["']?[A-Za-z][\w+.-]{1,32}://(\S*[^\s"',])""",
        r"with url: /(?:services(?=/T[A-Z\d]+/B)|api/webhooks)/(\S+)",  # urllib3 prints the path apart from the host.
        # Options whose names do not say that they take a password. Docker's `--user` takes a user and a group.
        r"""(?<![\w-])(?:-[A-Za-z]{0,4}[uU]|--(?:proxy-)?user)(?:["'], |[ =])?"""
        r"""(?:"[\w.@-]{0,128}:([^"\n]+)|'[\w.@-]{0,128}:([^'\n]+)"""
        r"""|(?![A-Z]:\\|\d+:\d+\b|root:root\b)(?:[\w.@-]{1,128}|(?<=\s)):(?!//)(\S+))""",
        r"""(?i:user)["']?[=:] ?(["'])[\w.@-]{1,128}:(?!\d+["']|//)(.{1,256}?)\1(?=[\s,)}]|$)""",  # In a repr.
        rf"\bhttps?(?= ){_SAME_COMMAND} -a [\w.@-]{{1,128}}:(\S+)",
        rf"\b(?:mysql|mariadb)\w{{0,8}}{_SAME_COMMAND} -p{_ARGUMENT}",
        r"\b(?:sshpass|mongo\w{0,8}|(?:docker|podman|registry|oras|skopeo|az|oc) login)"
        rf"{_SAME_COMMAND} -p ?{_ARGUMENT}",
        rf"\bredis-cli{_SAME_COMMAND} -a {_ARGUMENT}",
        rf"\bcurl{_SAME_COMMAND} -b {_ARGUMENT}",
        r"\b(?:wandb|vault) login +(?:--[\w-]{1,20}(?:[= ]http\S{1,200})? +){0,4}(?!-)([\w.-]{16,})",
        r"\bmachine \S{1,128}\s+login \S{1,128}\s+password (\S+)",  # A .netrc entry.
        r"IDENTIFIED BY '([^'\n]+)",
        r"""\b\w{0,16}(?:Basic|Digest|Proxy)Auth\(["'][^"'\n]{0,128}["'], ?["']([^\n]{1,256}?)["']\)""",
    )
]


def shaped_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each secret in `text` that is recognisable by its shape or its position."""
    return (match.span(match.lastindex or 0) for pattern in _PATTERNS for match in pattern.finditer(text))
