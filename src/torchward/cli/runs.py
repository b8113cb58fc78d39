"""`torchward runs`: list the recorded jobs."""

import click

from torchward.cli.options import json_option, record_option
from torchward.findings import printable
from torchward.record.reading.history import read_jobs
from torchward.record.reading.lookup import known_journals, no_runs
from torchward.render.report.job import join
from torchward.render.report.runs import print_runs, print_runs_json

_ROWS = 20


@click.command("runs")
@click.option("--all", "show_all", is_flag=True, help=f"List all, not only the newest {_ROWS}. --json always does.")
@record_option
@json_option
def command(show_all: bool, record: str | None, as_json: bool) -> None:
    """List the recorded runs, newest first.

    The attempts, requeues and nodes of one job share a row. `torchward report ROW` shows one.
    """
    jobs = read_jobs(known_journals(record))
    shown = [join(job) for job in (jobs if show_all or as_json else jobs[:_ROWS])]
    if as_json:
        print_runs_json(shown)
    elif shown:
        print_runs(shown, left_out=len(jobs) - len(shown))
    else:
        click.echo(f"torchward: {printable(no_runs(record))}", err=True)
