"""The output of `report`: the findings, each resource's peak, the timeline, and the end of a failed job's log."""

import sys

import click

from torchward.findings import as_text, printable
from torchward.record.reader import RecordedRun
from torchward.render import run_summary
from torchward.render.json import print_json
from torchward.render.run_summary import ResourceUsage, Tone
from torchward.render.terminal import print_findings, style

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 20
_MAX_EVENTS = 30
_LOG_LINES = 12


def print_run(run: RecordedRun) -> None:
    tone, outcome = run_summary.outcome(run)
    click.echo(f"{_colored(tone, outcome)}: {printable(run_summary.command_line(run))}")
    place = f"started {run_summary.start_time(run)} on {run.host}" + (f", in {run.directory}" if run.directory else "")
    click.echo(style("source", printable(place)))
    if explanation := run_summary.explanation(run):
        click.echo("\n  ".join(["\n" + printable(explanation), *map(printable, run_summary.exception_lines(run))]))
    if run.findings:
        click.echo()
        print_findings(run.findings)
    _section("Peak use", _resource_lines(run))
    _section("Timeline", _timeline_lines(run))
    for number, finding in run_summary.earlier_failures(run):
        _section(f"Attempt {number}", as_text(finding, style).split("\n"))
    if run.exit_code != 0:
        _section("End of standard output", [printable(line) for line in run.stdout[-_LOG_LINES:]])
        _section("End of standard error", [printable(line) for line in run.log[-_LOG_LINES:]])
    click.echo("\n" + style("source", printable(f"record: {run.path}")))


def print_run_json(run: RecordedRun) -> None:
    report = run.report or {}
    print_json(
        findings=[finding.to_dict() for finding in run.findings],
        exit_code=run.exit_code,
        attempts=report.get("attempts", []),
        exception=report.get("exception"),
        resume=next(({"step": e["step"], "verdict": e["verdict"]} for e in reversed(run.of_kind("resume"))), None),
        state=run.state,
        command=run.command,
        host=run.host,
        started=run.started,
        seconds=round(run.ended - run.started, 3),
        saves=run_summary.saves(run),
        resources=[{"name": r.name, "peak": r.peak.used, "limit": r.peak.limit} for r in run_summary.resources(run)],
        record=run.path,
    )


def _section(title: str, lines: list[str]) -> None:
    if lines:
        click.echo("\n".join(["", title, *(f"  {line}".rstrip() for line in lines)]))


def _resource_lines(run: RecordedRun) -> list[str]:
    resources = run_summary.resources(run)
    titles = [printable(resource.title) for resource in resources]
    amounts = [f"{r.amount(r.peak.used)} of {r.amount(r.peak.limit)}" for r in resources]
    title_width, amount_width = (max(map(len, column), default=0) for column in (titles, amounts))
    return [
        f"{title:<{title_width}}  {_colored(resource.tone, f'{resource.percent:>4}')}  {amount:<{amount_width}}  "
        + (_colored(resource.tone, _sparkline(resource, run.ended - run.started)) if sys.stdout.isatty() else "")
        for resource, title, amount in zip(resources, titles, amounts, strict=True)
    ]


def _sparkline(resource: ResourceUsage, seconds: float) -> str:
    """Draw the usage over the run. A full bar is the limit."""
    shares: dict[int, float] = {}
    for time, reading in resource.readings:
        column = min(int(time / (seconds or 1) * _SPARK_WIDTH), _SPARK_WIDTH - 1)
        shares[column] = max(reading.share, shares.get(column, 0))
    bars, bar = "", " "
    for column in range(_SPARK_WIDTH):
        if column in shares:
            bar = _BARS[min(int(shares[column] * len(_BARS)), len(_BARS) - 1)]
        bars += bar
    return bars


def _timeline_lines(run: RecordedRun) -> list[str]:
    events = list(run_summary.timeline(run))
    left_out, events = len(events) - _MAX_EVENTS, events[-_MAX_EVENTS:]
    width = len(run_summary.clock(run.ended - run.started))
    lines = [style("source", f"{left_out:,} earlier events are left out")] if left_out > 0 else []
    for seconds, _, tone, text in events:
        when = style("source", f"{run_summary.clock(seconds):>{width}}")
        lines.append(f"{when}  {printable(text) if tone == 'ok' else _colored(tone, printable(text))}")
    return lines


def _colored(tone: Tone, text: str) -> str:
    return text if tone == "plain" else style(tone, text)
