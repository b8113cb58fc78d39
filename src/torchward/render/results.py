"""The verdicts on checkpoints, at a terminal."""

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from torchward.findings import printable
from torchward.findings.units import count
from torchward.formats import CheckResult
from torchward.render.terminal import print_findings, style

if TYPE_CHECKING:
    from torchward.formats.repairing import Repair

MAX_FINDINGS_SHOWN = 10

_ROLES = {"ok": "ok", "damaged": "error", "foreign": "error", "in-progress": "warning", "unknown": "warning"}
_NEEDS = {
    "weights-only-blocked": "weights_only refuses it",
    "device-unavailable": "may need map_location",
    "checkpoint-incomplete": "has no RNG state",
}


def print_result(result: CheckResult) -> None:
    """One checkpoint, with all that is known of it."""
    line = f"{_verdict(result)}  {printable(result.path)}"
    click.echo(line if result.is_bad else f"{line} {printable(result.summary)}.")
    if result.load_with:
        click.echo(f"  Load it with {style('command', result.load_with)}.")
    if result.findings:
        click.echo()
        print_findings(result.findings)


def print_table(results: Sequence[CheckResult]) -> None:
    """A line for each checkpoint, then what is wrong with the bad ones, and the totals."""
    rows = [(r.verdict, r.format, r.verified, printable(r.path), printable(_note(r))) for r in results]
    heading = ("VERDICT", "FORMAT", "VERIFIED", "PATH", "")
    widths = [max(len(row[column]) for row in [heading, *rows]) for column in range(4)]
    for row in [heading, *rows]:
        line = "  ".join([*map(str.ljust, row, widths), row[4]]).rstrip()
        click.echo(style("source", line) if row is heading else style(_ROLES[row[0]], row[0]) + line[len(row[0]) :])
    findings = [finding for result in results if result.is_bad for finding in result.findings]
    if findings:
        click.echo()
        print_findings(findings[:MAX_FINDINGS_SHOWN])
    totals = Counter[str](result.verdict for result in results)
    click.echo(
        f"\n{count(len(results), 'checkpoint')}: {', '.join(f'{totals[v]:,} {v}' for v in _ROLES if totals[v])}."
    )
    if len(findings) > MAX_FINDINGS_SHOWN or any(result.findings and not result.is_bad for result in results):
        click.echo("Check one by itself for all that is known of it.")


def print_repair(repair: "Repair", output: str, *, err: bool) -> None:
    result, lost = repair.result, repair.lost_tensors
    lines = [f"{result.path} {result.summary}."]
    if result.is_bad:
        lines.append(result.findings[0].fixes[0].text)
    if lost:
        lines += [f"{count(len(lost), 'tensor')} lost:", *(f"  {name}" for name in lost)]
    if repair.refusal:
        lines.append(f"Nothing was written: {repair.refusal}.")
        lines += ["Add --partial to keep the other tensors."] * repair.needs_partial
    elif lost:
        lines.append(
            f"Wrote {output} without them. Load it with {repair.load_with}, then load_state_dict(strict=False)."
        )
    else:
        lines.append(f"Wrote {output}, with nothing lost. Load it with {repair.load_with}.")
    click.echo("\n".join(map(printable, lines)), err=err)


def print_passed_over(results: Sequence[CheckResult]) -> None:
    for result in results:
        reason = printable(f"{result.path} ({result.verdict}): it {result.summary}")
        click.echo(f"torchward: passed over {reason}", err=True)


def _verdict(result: CheckResult) -> str:
    return style(_ROLES[result.verdict], result.verdict)


def _note(result: CheckResult) -> str:
    if result.verdict != "ok":
        return result.summary.removeprefix("is ")
    needs = dict.fromkeys(_NEEDS[finding.cause] for finding in result.findings if finding.cause in _NEEDS)
    return "; ".join(filter(None, [result.load_with, *needs]))
