"""Find the values that follow secret names in command lines, reprs, JSON, YAML, headers, URLs and tables."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from torchward.findings.patterns import lazy_compile
from torchward.record.masking.names import JUDGED_CHARACTERS, SecretKind, is_secret, kind_of_name

_QUOTE = r"""\\{0,7}["']"""  # Text inside a JSON string has its quotes escaped, perhaps several times.
_NAME = lazy_compile(
    rf"""(?<![\w.-])(?=[\w.-]*?(?i:pass|pw|secret|token|key|auth|cred|cookie|hook|bearer|jwt|psk|pat|sig|sas|sid|sess))
    (?P<name>[\w.-]+)
    (?:
        # {{"name": "PASSWORD", "value": X}}, and the same in YAML
        (?:{_QUOTE})?[,:]?\s{{1,80}}(?:\{{\s*)?(?:{_QUOTE})?[Vv]alue(?:{_QUOTE})?[ ]?[:=][ ]*
      | :[ ](?:str|Optional\[str\]|str[ ]\|[ ]None)[ ]=[ ]
      | (?:{_QUOTE})?\]?[ \t]*(?:=>|:=|==(?=[ ]?["'])|=(?!=)|%3[Dd]|(?P<colon>:)(?!:))
        (?:\n[ ]+(?=["'])|[ \t]*)
      | [ ]\.{{3,}}[ ]|[ ]+[|│][ ]+          # a table's row
      | >(?=[^<\n]{{1,200}}</)               # XML
      | (?P<comma>{_QUOTE},\s*)(?=b?{_QUOTE})
      | (?P<space>[ \t]+(?:(?:is|was|to):?[ ]|\\\n\s*)?)
    )""",
    re.VERBOSE,
)
_PREVIOUS_WORD = lazy_compile(r"[A-Za-z]+ $")
_OPTION = lazy_compile(r"-[\w.-]{1,200}")
_ARGUMENT = lazy_compile(r"(?:-[\w-]{1,64}=|\+\+?)??(?P<name>[\w.-]{1,200})=(?P<value>.*)", re.DOTALL)
_SCRIPT_OPTION = lazy_compile(r"-[a-z]{0,3}c|--wrap|--command")  # Its argument is a whole command line.
_SWITCH = lazy_compile(r"-+(?:use|no|ask|with|without|skip|enable|disable|require|add)[_-]")
_NEXT_OPTION = lazy_compile(r"""["']?(?:--[a-z]|-[A-Za-z](?![^\s"']))""")

# Each pattern for a value has a group `value`, and matches at the latest at the end of the line.
_QUOTED = lazy_compile(
    rf"""[bruf]?(?P<quote>{_QUOTE})
    (?P<value>(?:\\*'"'"'|'\\''|(?P=quote)\n[ ]+(?P=quote)|\\+.?|.)*?)  # shell quoting, pprint's line breaks
    (?:(?P=quote)(?!\n[ ]+(?P=quote))(?=(?:{_QUOTE})?(?:[\s,;)\]}}>&/.]|\\n|$))|$)""",
    re.VERBOSE | re.MULTILINE,
)
_COLLECTION = lazy_compile(  # ('bob', 'X'), [X, Y], {'a': {'b': 'X'}}, SecretStr('X'), or ODBC's {X}
    rf"""(?:(?:[A-Z]\w{{0,40}})?[(\[{{]\s{{0,80}}(?=b?{_QUOTE})|[\[{{](?=[\w:+/= .-]{{1,80}},[ ])
    |(?<==)\{{(?=[^}}\n]{{1,200}}\}};))
    (?P<value>(?:"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?|(?<=,)\n
    |[(\[{{][^()\[\]{{}}\n]*[)\]}}]|[^)\]}}\n])*)""",
    re.VERBOSE,
)
_YAML_BLOCK = lazy_compile(r"[|>][+-]?\n(?P<indent> +)(?P<value>.*(?:\n(?P=indent).*)*)")

# An unquoted value may contain any punctuation. It ends where the next field starts or the enclosing text closes.
_END = (
    r"""(?:[,;&] ?|\\n {0,16})["']?[\w.-]{1,64}["']?(?:=|: )|;[A-Za-z ]{1,32}="""
    r"""|</[\w.-]{1,64}>|\\?["'][,)\]}]|[,;)\]}"']{0,4}\r?$"""
)
_WORD = lazy_compile(rf"""(?P<value>(?:(?i:bearer|basic|token) )?.?(?:\\ |.)*?)(?={_END}|[,;)\]}}"']{{0,4}}\s)""", re.M)
_SHELL_WORD = lazy_compile(r"""(?P<value>.?(?:\\ |.)*?)(?=\\?["'][,)\]}]|[;)\]"'`]{0,4}(?:\s|$))""")
_SHELL_WORDS = lazy_compile(
    r"""(?P<value>[^\s"']{1,128}(?: \w{1,32}){1,8})(?= --|$)""", re.M
)  # From " ".join(sys.argv).
_PHRASE = lazy_compile(
    rf"""(?P<value>.?.*?)(?={_END}|["';)] |,? (?:["']?[\w.-]{{1,64}}["']?(?:=|: )|--?[A-Za-z]|&& |# |[|│](?: |$)))""",
    re.M,
)
_REST_OF_HEADER = lazy_compile(
    r"""(?P<value>(?:="[^"\n]{0,4096}"|.)*?)(?=\\?["'](?:[\s,)\]}]|$)|\\r\\n|\r?$)""", re.MULTILINE
)
_SENTENCE = lazy_compile(r"[A-Za-z][a-z]{0,14}(?:[.:,]? [A-Za-z]|\.$)|\[Errno |expired\b|invalid\b|missing\b", re.M)
_LETTERS_AND_DIGITS = lazy_compile(r"(?=.*\d)(?=.*[A-Za-z])[^(]{6,}")


def assigned_secrets(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each value in `text` that its name marks as secret."""
    position = 0
    while match := _NAME.search(text, position):
        position = match.end()
        name = match["name"][-JUDGED_CHARACTERS:]
        before = text[max(0, match.start() - 16) : match.start()]
        if (kind := _kind_in_context(match, name, before)) is None:
            continue
        unquoted = _unquoted_patterns(kind, name)
        value = _read_value(text, position, position + JUDGED_CHARACTERS, unquoted)["value"]
        if is_secret(kind, value) and not _is_prose(match, kind, before, value):
            if match["colon"] and kind is SecretKind.TOKEN and not _PREVIOUS_WORD.search(before):
                unquoted = (_PHRASE,)  # In YAML, any value may contain spaces.
            start, position = _read_value(text, position, len(text), unquoted).span("value")
            yield start, position


def secret_arguments(command: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yield the index of each argument that ends in a named secret, and the offset at which the secret starts."""
    for index, (previous, argument) in enumerate(pairwise(["", *command])):
        match = None if _SCRIPT_OPTION.fullmatch(previous) else _ARGUMENT.fullmatch(argument)
        if _OPTION.fullmatch(previous) and is_secret(_kind_of_option(previous, argument, 0), argument):
            yield index, 0
        elif match and is_secret(kind_of_name(match["name"]), match["value"].strip("\"',)")):
            yield index, match.start("value")


def _kind_of_option(name: str, text: str, position: int) -> SecretKind | None:
    """Judge an option that is followed by a separate word, at `position` in `text`. The option may take no value."""
    kind = None if _NEXT_OPTION.match(text, position) else kind_of_name(name)
    return SecretKind.AMBIGUOUS if kind and _SWITCH.match(name) else kind


def _kind_in_context(match: re.Match[str], name: str, before: str) -> SecretKind | None:
    kind = kind_of_name(name)
    if kind is None or (name.startswith("-") and match["colon"]):  # argparse's "argument --password: expected ..."
        return None
    if name.startswith("-"):
        return _kind_of_option(name, match.string, match.end()) if match["space"] or match["comma"] else kind
    if name in ("key", "sig") and before.endswith(("?", "&")):  # In a URL's query.
        return SecretKind.TOKEN
    if name.isalpha() and (previous := _PREVIOUS_WORD.search(before)):  # "API key", "time per token"
        kind = kind_of_name(previous[0] + name)
    if match["comma"] and not before.rstrip("\\\"'b").endswith("("):  # A list of names, and no (name, value) pair.
        return kind and SecretKind.AMBIGUOUS
    if match["space"] and kind not in (SecretKind.PASSWORD, SecretKind.TOKEN):
        return kind and SecretKind.AMBIGUOUS
    return kind


def _is_prose(match: re.Match[str], kind: SecretKind, before: str, value: str) -> bool:
    """Recognise sentences such as "the password is wrong" and "Invalid token: expired"."""
    if match["name"].startswith("-") or kind is SecretKind.AMBIGUOUS:
        return False
    first_word = value.partition(" ")[0]
    if match["space"]:
        quoted_password = kind is SecretKind.PASSWORD and match.string.startswith(("'", '"'), match.end())
        return not (quoted_password or _LETTERS_AND_DIGITS.fullmatch(first_word))
    in_sentence = match["colon"] and match["name"].isalpha() and _PREVIOUS_WORD.search(before)
    return bool(in_sentence and kind is SecretKind.TOKEN and _SENTENCE.match(match.string, match.end()))


def _unquoted_patterns(kind: SecretKind, name: str) -> tuple[re.Pattern[str], ...]:
    is_password = kind in (SecretKind.PASSWORD, SecretKind.SHORT_PASSWORD)
    if name.startswith("-"):
        return (_SHELL_WORDS, _SHELL_WORD) if is_password else (_SHELL_WORD,)
    return (_REST_OF_HEADER if kind is SecretKind.HEADER else _PHRASE if is_password else _WORD,)


def _read_value(text: str, start: int, end: int, unquoted: Sequence[re.Pattern[str]]) -> re.Match[str]:
    patterns = (_QUOTED, _COLLECTION, _YAML_BLOCK, *unquoted)
    return next(match for pattern in patterns if (match := pattern.match(text, start, end)))
