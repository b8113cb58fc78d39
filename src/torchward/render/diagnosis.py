"""Print a diagnosis at a terminal."""

import re
from collections.abc import Iterator
from dataclasses import replace

import click

from torchward.diagnosis.reader import Diagnosis
from torchward.findings import as_text, printable, root_cause
from torchward.findings.text import place_of
from torchward.render.terminal import style

_NOT_THE_PROGRAM = re.compile(
    r"^[\w.]*(?:Connect|Timeout|HTTP|URL|SSL|Comm|ChunkedEncoding)\w*(?:Error|Timeout)|couldn't connect"
    r"|shared object|DLL load|undefined symbol|NVIDIA driver|CUDA driver|No CUDA GPUs|no kernel image|unknown error"
    r"|unspecified launch failure|NCCL error|nccl[A-Z]\w+Error"
)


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
        return (
            f"A process crashed in native code{'' if 'what()' in crash.text else ', and the log does not show why'}.\n"
            f"  {printable(f'{place_of(crash)}  {crash.text}')}\n"
            "  To see the Python line that it was on, run it again with: python -X faulthandler"
        )
    if diagnosis.interrupted:
        return "The job was interrupted, as by Ctrl-C. That is not a failure of the machine."
    if any(finding.severity == "error" for finding in diagnosis.findings):
        return "The log does not show for sure why the job failed."
    if diagnosis.findings:
        return "Nothing in the log ended the job."
    return "The log shows no failure that torchward knows."


def describe_unknown_error(error: str) -> str:
    """Return a sentence on whether an exception that matches no cause is a bug in the program."""
    if _NOT_THE_PROGRAM.search(error):
        return "This error has no cause that torchward knows. It may lie in the network, a driver or the installation."
    return "This looks like an ordinary error in the program, not a failure of the machine."


def describe_bug(diagnosis: Diagnosis) -> str:
    """Describe the ordinary error and the user's frame as plain text. Returns an empty string if there is none."""
    if (error := diagnosis.exception) is None:
        return ""
    lines = [describe_unknown_error(error.evidence.text), f"  {place_of(error.evidence)}  {error.evidence.text}"]
    if error.frame:
        lines.append(f"  Raised from {error.frame}" + (f": {error.frame.source}" if error.frame.source else "."))
    lines += [f"  {sentence}" for sentence in (error.sample, error.consequence) if sentence]
    return "\n".join(map(printable, lines))
