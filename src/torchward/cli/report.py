"""`torchward report`: show a recorded run."""

import os

import click

from torchward.cli.options import json_option, record_option
from torchward.findings import printable
from torchward.record.reading.lookup import find_job
from torchward.record.reading.reader import UnreadableRecord
from torchward.render.report.job import Job, join
from torchward.render.report.run import print_run, print_run_json


@click.command("report")
@click.argument("name", required=False, metavar="[ROW|PATH]")
@click.option("-o", "--output", metavar="FILE.html", help="Write one HTML page, which needs no network.")
@record_option
@json_option
def command(name: str | None, output: str | None, record: str | None, as_json: bool) -> None:
    """Show a recorded job, the last by default: how it ended, what was lost, and how to continue it.

    ROW is a number from `torchward runs`, or a Slurm job's id. PATH is the job's folder of checkpoints, its --resume
    folder, its log, or its record.
    """
    try:
        run = join(find_job(name and os.path.expanduser(name), record))
    except UnreadableRecord as error:
        raise click.UsageError(str(error)) from None
    if output is not None:
        _write_page(run, output)
        click.echo(f"Wrote {printable(output)}", err=True)
    if as_json:
        print_run_json(run)
    elif output is None:
        print_run(run)


def _write_page(run: Job, output: str) -> None:
    from torchward.render.report.html import run_as_html
    from torchward.storage.files.commit import commit

    if os.path.isfile(output) and not output.lower().endswith((".html", ".htm")) and os.path.getsize(output):
        raise click.UsageError(f"{output} already exists, and only a .html file is replaced")
    page = run_as_html(run).encode()
    try:
        with commit(output) as temp:
            temp.write(page)
    except OSError as error:
        raise OSError(error.errno, error.strerror, output) from None
