"""The output of `runs`: a row for each job."""

import os

import click

from torchward.findings import printable, root_cause
from torchward.render.json import print_json
from torchward.render.report import run_summary
from torchward.render.report.job import Job
from torchward.render.report.run import colored
from torchward.render.report.times import clock, local_time
from torchward.render.report.work import work_of
from torchward.render.terminal import style

_HEADINGS = ("#", "STARTED", "RAN", "OUTCOME", "CAUSE", "STEP", "WHERE", "COMMAND")
_LONGEST_COMMAND = 100


def print_runs(jobs: list[Job], left_out: int) -> None:
    rows = [[printable(cell) for cell in _cells(number, job)] for number, job in enumerate(jobs, start=1)]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    click.echo(style("source", "  ".join(map(str.ljust, _HEADINGS, widths)).rstrip()))
    for job, row in zip(jobs, rows, strict=True):
        cells = list(map(str.ljust, row, widths))
        cells[3] = colored(run_summary.outcome(job)[0], cells[3])
        click.echo("  ".join(cells).rstrip())
    more = f" {left_out:,} older ones are left out; --all lists them." if left_out else ""
    click.echo(style("source", f"\n`torchward report N` shows row N.{more}"), err=True)


def print_runs_json(jobs: list[Job]) -> None:
    print_json(runs=[{"row": number, **run_summary.overview(job)} for number, job in enumerate(jobs, start=1)])


def _cells(number: int, job: Job) -> list[str]:
    outcome, work, command = run_summary.outcome_word(job), work_of(job), run_summary.command_line(job)
    root, attempts = root_cause(job.findings), len(job.of_kind("attempt-started"))
    cause = run_summary.stop_reason(job) or (root and root.cause)
    if not cause and (lines := run_summary.exception_lines(job)):
        cause = lines[-1].partition(":")[0][:40]
    home, directory = os.path.expanduser("~") + os.sep, job.directory or ""
    nodes = len(job.starts[-1])
    return [
        str(number),
        local_time(job.starts[0][0].started)[:16],
        clock(job.ended - job.started),
        outcome + (f", {attempts} attempts" if attempts > 1 else ""),
        cause or (f"exit code {job.exit_code}" if outcome == "failed" else "-"),
        "-" if work.step is None else f"{work.step:,}{'' if work.step_is_exact else '+'}",
        (f"job {job.scheduled['id']} " if job.scheduled else "")
        + (job.node if nodes == 1 else f"{job.node}+{nodes - 1}")
        + f":{f'~{directory[len(home) - 1 :]}' if directory.startswith(home) else directory}",
        command if len(command) <= _LONGEST_COMMAND else f"{command[:60]} ... {command[-35:]}",
    ]
