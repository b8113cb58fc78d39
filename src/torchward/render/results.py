"""Print the results of `check`, `latest` and `repair` at a terminal."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from torchward.findings import printable
from torchward.findings.units import count, format_size, format_time
from torchward.formats import CheckResult
from torchward.render.terminal import print_findings, style

if TYPE_CHECKING:
    from torchward.formats import Search
    from torchward.formats.repair.copy import RepairOutcome

MAX_FINDINGS_SHOWN = 10

_ROLES = {
    "ok": "ok",
    "partial": "warning",
    "damaged": "error",
    "foreign": "error",
    "in-progress": "warning",
    "unknown": "warning",
}
_HEADING = ("VERDICT", "FORMAT", "VERIFIED", "PATH", "STEP", "SIZE", "AGE", "NOTE")


def print_result(result: CheckResult) -> None:
    """Print everything that is known of one checkpoint."""
    line = f"{style(_ROLES[result.verdict], result.verdict)}  {printable(result.path)}"
    click.echo(line if result.is_bad else f"{line} {printable(result.summary)}.")
    if facts := describe(result):
        click.echo(f"  {facts}")
    if result.load_with:
        click.echo(f"  Load it with {style('command', result.load_with)}.")
    if result.findings:
        click.echo()
        print_findings(result.findings)


def print_table(results: Sequence[CheckResult]) -> None:
    """Print a row for each checkpoint, then what is wrong with the bad ones, and the totals."""
    rows = [_HEADING, *map(_row, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        click.echo(style("source", line) if row is _HEADING else style(_ROLES[row[0]], row[0]) + line[len(row[0]) :])
    findings = [finding for result in results if result.is_bad for finding in result.findings]
    if findings:
        click.echo()
        print_findings(findings[:MAX_FINDINGS_SHOWN])
    totals = Counter[str](result.verdict for result in results)
    click.echo(
        f"\n{count(len(results), 'checkpoint')}: {', '.join(f'{totals[v]:,} {v}' for v in _ROLES if totals[v])}."
    )
    if len(findings) > MAX_FINDINGS_SHOWN or any(result.findings and not result.is_bad for result in results):
        click.echo("Check one by itself to see its details.")


def print_repair(repair: "RepairOutcome", output: str, *, err: bool) -> None:
    """Print what was wrong, which tensors are lost, and whether `output` was written."""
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


def print_search(found: "Search") -> None:
    """Say on standard error what `latest` passed over, what else is damaged, and what it chose."""
    lines = [
        f"{label} {result.path} ({result.verdict}): it {result.summary}"
        for label, results in (("passed over", found.passed_over), ("also found", found.also_damaged))
        for result in results
    ]
    if found.good and sys.stderr and sys.stderr.isatty():
        lines.append(describe(found.good))
    for line in lines:
        click.echo(f"torchward: {printable(line)}", err=True)


def describe(result: CheckResult) -> str:
    """Return a checkpoint's step, size and age: `step 2,000, 1.4 GB, written 3 hours ago`."""
    facts = [
        None if result.step is None else f"step {result.step:,}",
        None if result.epoch is None else f"epoch {result.epoch:,}",
        None if result.size is None else format_size(result.size),
        None if result.modified is None else f"written {_age(result.modified)} ago",
    ]
    return ", ".join(filter(None, facts))


def _row(result: CheckResult) -> tuple[str, ...]:
    step = f"{result.step:,}" if result.step is not None else "-" if result.epoch is None else f"epoch {result.epoch:,}"
    size = "-" if result.size is None else format_size(result.size)
    age = "-" if result.modified is None else _age(result.modified)
    path, note = printable(result.path), printable(_note(result))
    return result.verdict, result.format, result.verified, path, step, size, age, note


def _age(modified: float) -> str:
    return format_time(max(1, time.time() - modified))


def _note(result: CheckResult) -> str:
    if result.verdict != "ok":
        return result.summary
    notes = [result.load_with]
    if result.findings:
        from torchward import causes  # The catalogue is slow to import.

        notes += dict.fromkeys(causes.get(finding.cause).load_caveat for finding in result.findings)
    return "; ".join(filter(None, notes))
