"""A finding as plain text, safe to print whatever a log or a file name holds."""

import re
import shlex
from collections.abc import Callable

from torchward.findings.finding import Evidence, Finding
from torchward.findings.notes import Heading

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates of undecodable file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Style = Callable[[str, str], str]
"""Takes a part's role (a severity, `source` or `command`) and its text; returns the text to print."""


def printable(text: str) -> str:
    """`text` on one line, with each character that a terminal would obey written as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text.replace("\t", " "))


def shell_path(path: str) -> str:
    """`path` as one word of a shell command, never read as an option."""
    return shlex.quote(f"./{path}" if path.startswith("-") else path)


def place_of(evidence: Evidence) -> str:
    """Where a piece of evidence is from: `job.log:212 (rank 1)`."""
    place = evidence.source if evidence.line is None else f"{evidence.source}:{evidence.line}"
    return place if evidence.rank is None else f"{place} (rank {evidence.rank})"


def as_text(finding: Finding, style: Style = lambda role, text: text) -> str:
    """What happened, the proof, then what to do."""
    heading = printable(str(Heading(finding.cause, finding.confidence, finding.severity)))
    lines = [f"{style(finding.severity, heading)}  {printable(finding.summary)}"]
    lines += [f"  {printable(detail)}" for detail in finding.details]
    lines += [f"  {style('source', printable(place_of(e)))}  {printable(e.text)}" for e in finding.evidence]
    if finding.fixes:
        lines.append("")
    for number, fix in enumerate(finding.fixes, start=1):
        lines.append(f"  {number}. {printable(fix.text)}")
        if fix.command:
            lines += [f"       {style('command', printable(line))}" for line in fix.command.split("\n")]
    return "\n".join(lines)
