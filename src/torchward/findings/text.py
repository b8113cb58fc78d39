"""Format a finding as plain text that is safe to print, whatever a log or a file name contains."""

import re
from collections.abc import Callable

from torchward.findings.finding import Evidence, Finding
from torchward.findings.notes import Heading
from torchward.findings.patterns import lazy_compile
from torchward.findings.shell import shell_path as shell_path

# C0 and C1 controls, line separators, bidirectional overrides, and the surrogates of undecodable file names.
_UNPRINTABLE = lazy_compile("[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Style = Callable[[str, str], str]
"""Colors text. Its arguments are the text's role (a severity, `source` or `command`) and the text."""


def printable(text: str) -> str:
    """Return `text` on one line, with terminal control characters written as escapes."""
    if text.isascii() and text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], text.replace("\t", " "))


def natural_key(name: str) -> list[str]:
    """Return a key that sorts `model_9` before `model_10`."""
    return [part.zfill(32) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def place_of(evidence: Evidence) -> str:
    """Return where a piece of evidence comes from, such as `job.log:212 (rank 1)`."""
    place = evidence.source if evidence.line is None else f"{evidence.source}:{evidence.line}"
    return place if evidence.rank is None else f"{place} (rank {evidence.rank})"


def as_text(finding: Finding, style: Style = lambda role, text: text) -> str:
    """Format a finding: what happened, the evidence, then the fixes."""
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
