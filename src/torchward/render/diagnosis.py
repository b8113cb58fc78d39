"""Print a diagnosis at a terminal."""

from collections.abc import Iterator
from dataclasses import replace

import click

from torchward.diagnosis.reader import Diagnosis
from torchward.findings import as_text, printable, root_cause
from torchward.findings.text import place_of
from torchward.render.terminal import style


def print_diagnosis(diagnosis: Diagnosis) -> None:
    """Print the findings. If none is a root cause, first say what the log shows instead."""
    click.echo("\n\n".join(_paragraphs(diagnosis)))


def _paragraphs(diagnosis: Diagnosis) -> Iterator[str]:
    answer = root_cause(diagnosis.findings)
    if answer is None:
        yield _no_answer(diagnosis)
    first_error = next((finding for finding in diagnosis.findings if finding.severity == "error"), None)
    candidates = [f for f in diagnosis.findings if f is not first_error and f.confidence == "possible"]
    for finding in diagnosis.findings:
        if finding not in candidates:
            yield as_text(finding, style)
        elif finding is candidates[0]:
            these = "these causes" if len(candidates) > 1 else "this cause"
            brief = (as_text(replace(f, evidence=(), fixes=(), details=()), style) for f in candidates)
            yield "\n  ".join([f"The log does not rule out {these}:", *brief])


def _no_answer(diagnosis: Diagnosis) -> str:
    if diagnosis.exception:
        return describe_bug(diagnosis)
    if crash := diagnosis.crash:
        return f"The cause of this error is not known.\n  {printable(f'{place_of(crash)}  {crash.text}')}"
    if diagnosis.interrupted:
        return "The job was interrupted, as by Ctrl-C. That is not a failure of the machine."
    if any(finding.severity == "error" for finding in diagnosis.findings):
        return "The log does not show for sure why the job failed."
    if diagnosis.findings:
        return "Nothing in the log ended the job."
    return "The log shows no failure that torchward knows."


def describe_unknown_error(error: str, is_mistake: bool = False) -> str:
    """Return a sentence on an exception that matches no cause."""
    if is_mistake:
        return "This looks like an ordinary error in the program, not a failure of the machine."
    if error.startswith("ModuleNotFoundError"):
        return "A Python module is not installed, or is not on the path of the Python that ran the job."
    return "The cause of this error is not known. It may lie in the program, its data or the installation."


def describe_bug(diagnosis: Diagnosis) -> str:
    """Describe the ordinary error and the user's frame as plain text. Returns an empty string if there is none."""
    if (error := diagnosis.exception) is None:
        return ""
    text = error.evidence.text
    lines = [describe_unknown_error(text, error.is_mistake), f"  {place_of(error.evidence)}  {text}"]
    if error.frame:
        lines.append(f"  Raised from {error.frame}" + (f": {error.frame.source}" if error.frame.source else "."))
    lines += [f"  {sentence}" for sentence in (error.sample, error.consequence) if sentence]
    return "\n".join(map(printable, lines))
