"""The output of `report`: how far the job got, the findings, peaks, timeline and output, and how to continue."""

import sys
from dataclasses import asdict

import click

from torchward.findings import as_text, printable, root_cause
from torchward.findings.shell import shell_path
from torchward.record.tail import SHOWN_LINES
from torchward.render.json import print_json
from torchward.render.report import run_summary
from torchward.render.report.continuation import continuation
from torchward.render.report.job import Job
from torchward.render.report.run_summary import ResourceUsage, Tone
from torchward.render.report.times import clock, local_time
from torchward.render.report.work import facts, work_of
from torchward.render.terminal import print_findings, style

_BARS = "▁▂▃▄▅▆▇█"
_SPARK_WIDTH = 20
_MAX_EVENTS = 30


def print_run(run: Job) -> None:
    tone, outcome = run_summary.outcome(run)
    click.echo(f"{colored(tone, outcome)}: {printable(run_summary.command_line(run))}")
    place = f"started {local_time(run.started)} on {run_summary.place(run)}"
    click.echo(style("source", printable(place + (f", in {run.directory}" if run.directory else ""))))
    work = work_of(run)
    if found := facts(run, work):
        click.echo("".join(f"\n  {label:<11}{printable(text)}" for label, text in found))
    if explanation := run_summary.explanation(run):
        click.echo("\n  ".join(["\n" + printable(explanation), *map(printable, run_summary.exception_lines(run))]))
    if run.findings:
        click.echo()
        print_findings(run.findings)
    _section(
        "Nodes", [f"{printable(names)}  {colored(t, printable(text))}" for names, t, text in run_summary.nodes(run)]
    )
    _section("Peak use", _resource_lines(run))
    _section("Timeline", _timeline_lines(run))
    for number, finding in run_summary.earlier_failures(run):
        _section(f"Attempt {number}", as_text(finding, style).split("\n"))
    _section("End of standard output", [printable(line) for line in run.stdout[-SHOWN_LINES:]])
    _section(run_summary.log_title(run), [printable(line) for line in run.log[-SHOWN_LINES:]])
    if way := continuation(run, work):
        _section("To continue", [printable(way.text)])
        for command in way.commands:  # Indenting a later line would change the quoted argument that it is part of.
            click.echo("    " + style("command", "\n".join(map(printable, command.split("\n")))))
    click.echo("\n" + style("source", printable(f"record: {run.path}")))


def print_pointer(run: Job) -> None:
    """Point from a log that explains nothing to the record of its run."""
    root, started = root_cause(run.findings), local_time(run.started)
    lines = [
        f"This log matches a recorded run, started {started}: {run_summary.command_line(run)}",
        f"  {run_summary.outcome(run)[1]}" + (f": {root.cause}." if root else ".") + " For all that its record shows:",
    ]
    command = style("command", printable(f"torchward report {shell_path(run.path)}"))
    click.echo("\n".join(["", *map(printable, lines), f"    {command}"]))


def print_run_json(run: Job) -> None:
    work, last = work_of(run), run.last_start
    way = continuation(run, work)
    print_json(
        findings=[finding.to_dict() for finding in run.findings],
        attempts=last.attempts,
        all_attempts=run.attempts,
        exception=run.report and run.report["exception"],
        resume=next(({"step": e["step"], "verdict": e["verdict"]} for e in reversed(run.of_kind("resume"))), None),
        **run_summary.overview(run) | asdict(work),
        continued_in=run.continued_in,
        continue_command="\n".join(way.commands) if way and way.commands else None,
        continue_note=way and way.text,
        nodes=[
            {"host": node.node, "outcome": run_summary.outcome_word(node), "exit_code": node.exit_code}
            for node in run.starts[-1]
        ],
        saves=run_summary.saves(last),
        resources=[{"name": r.name, "peak": r.peak.used, "limit": r.peak.limit} for r in run_summary.resources(last)],
        stdout=run.stdout or (run.log if run.has_one_output else []),
        stderr=run.log,
    )


def _section(title: str, lines: list[str]) -> None:
    if lines:
        click.echo("\n".join(["", title, *(f"  {line}".rstrip() for line in lines)]))


def _resource_lines(run: Job) -> list[str]:
    resources = run_summary.resources(run)
    titles = [printable(resource.title) for resource in resources]
    amounts = [f"{r.amount(r.peak.used)} of {r.amount(r.peak.limit)}" for r in resources]
    title_width, amount_width = (max(map(len, column), default=0) for column in (titles, amounts))
    return [
        f"{title:<{title_width}}  {colored(resource.tone, f'{resource.percent:>4}')}  {amount:<{amount_width}}  "
        + (colored(resource.tone, _sparkline(resource, run.ended - run.started)) if sys.stdout.isatty() else "")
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


def _timeline_lines(run: Job) -> list[str]:
    events = list(run_summary.timeline(run))
    left_out, events = len(events) - _MAX_EVENTS, events[-_MAX_EVENTS:]
    width = len(clock(run.ended - run.started))
    lines = [style("source", f"{left_out:,} earlier events are left out")] if left_out > 0 else []
    for seconds, _, tone, text in events:
        when = style("source", f"{clock(seconds):>{width}}")
        lines.append(f"{when}  {printable(text) if tone == 'ok' else colored(tone, printable(text))}")
    return lines


def colored(tone: Tone, text: str) -> str:
    return text if tone == "plain" else style(tone, text)
