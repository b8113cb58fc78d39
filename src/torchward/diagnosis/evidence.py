"""Quote an event as one short line of evidence, without secrets or the text that a person wrote around it."""

from torchward.diagnosis.events import FailureEvent
from torchward.diagnosis.parse.codes import errno_offset
from torchward.diagnosis.parse.line_kinds import PERSONAL, is_personal
from torchward.diagnosis.phrases import normalize, offset_in
from torchward.findings import Evidence
from torchward.findings.patterns import lazy_compile

_LONGEST = 240
_HEAD = 50
_WRAPPED_LENGTH = 60
_MOST_MASKED = 4000

_SENTENCE_END = lazy_compile(r".*[.!?](?= )")
_LACKS_ITS_MESSAGE = lazy_compile(r"(?!Assertion|Memory|EOF|NotImplemented)[\w.]+Error")
_ERROR_WORDS = lazy_compile(r"\w(?:Error|Exception)\b|[Ee]rror:|cannot open|undefined symbol|DLL load|Errno")


def evidence_for(event: FailureEvent) -> Evidence:
    """Quote the start of the event's message, and the part that shows the cause."""
    from torchward.record.masking import mask_text

    text, offset = _message(event)
    # Mask before shortening, which could separate a secret from the name that marks it.
    before, text = mask_text(text[: min(offset, _MOST_MASKED)]), mask_text(text[: offset + _MOST_MASKED])
    offset = len(before) + max(0, offset - _MOST_MASKED)
    if len(text) > _LONGEST and offset > _LONGEST // 2:
        text = f"{text[:_HEAD].rpartition(' ')[0]} ... {text[offset:]}"
    text = " ".join(text.split())
    if len(text) > _LONGEST:
        text = f"{text[:_LONGEST].rsplit(' ', 1)[0]} ..."
    return Evidence(event.source, text, event.line or None, event.rank)


def _message(event: FailureEvent) -> tuple[str, int]:
    """Join the lines that belong to the message. Returns the text, and where the cause's sign starts in it."""
    text, offset, previous, is_quoting = "", 0, "", True
    remaining = (event.match.offset or errno_offset(normalize(event.text))) if event.match else 0
    for line in event.lines or (event.text,):
        length = len(normalize(line))
        if 0 <= remaining < length:
            text += " " * bool(text) if is_quoting and (not text or _continues(previous, line)) else " ... "
            offset, is_quoting = len(text) + offset_in(line.strip(), remaining), True
            text += line.strip()
        elif line:
            is_quoting = not text or (is_quoting and _continues(previous, line))
            text += f" {line.strip()}" if is_quoting else ""
        remaining, previous = remaining - length, line
    if personal := PERSONAL.search(text, offset + 1):
        sentence_end = _SENTENCE_END.match(text, max(offset, personal.start() - _WRAPPED_LENGTH), personal.start())
        # Without a sentence before it, this may be the program's own message, such as "ValueError: I need a GPU".
        if sentence_end or event.match:
            text = text[: sentence_end.end() if sentence_end else personal.start()]
    return text, offset


def _continues(previous: str, line: str) -> bool:
    """Return whether `line` is more of an exception's message. `previous` is empty after a blank line."""
    if is_personal(line):
        return False
    is_wrapped = len(previous) >= _WRAPPED_LENGTH and previous[-1].isalpha() and not line[0].isupper()
    is_unfinished = is_wrapped or previous.endswith((":", ",", "(")) or _LACKS_ITS_MESSAGE.fullmatch(previous)
    return bool(is_unfinished or line.startswith(" ") or _ERROR_WORDS.search(line))
