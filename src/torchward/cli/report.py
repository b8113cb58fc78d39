"""`torchward report`: show a recorded run."""

import os

import click

from torchward.cli.options import json_option
from torchward.findings import printable
from torchward.record.reader import RecordedRun, UnreadableRecord, find_journal, read_run
from torchward.render.run import print_run, print_run_json


@click.command("report")
@click.argument("record", required=False, envvar="TORCHWARD_RECORD")
@click.option("-o", "--output", metavar="FILE.html", help="Write one HTML page, which needs no network.")
@json_option
def command(record: str | None, output: str | None, as_json: bool) -> None:
    """Show a recorded run, the last by default.

    RECORD is the folder that `run` named, or one run's file in it. It is also read from TORCHWARD_RECORD.
    """
    try:
        run = read_run(find_journal(record and os.path.expanduser(record)))
    except UnreadableRecord as error:
        raise click.UsageError(str(error)) from None
    if output is not None:
        _write_page(run, output)
        click.echo(f"Wrote {printable(output)}", err=True)
    if as_json:
        print_run_json(run)
    elif output is None:
        print_run(run)


def _write_page(run: RecordedRun, output: str) -> None:
    from torchward.render.html import run_as_html
    from torchward.storage.files.commit import commit

    if os.path.isfile(output) and not output.lower().endswith((".html", ".htm")) and os.path.getsize(output):
        raise click.UsageError(f"{output} already exists, and only a .html file is replaced")
    page = run_as_html(run).encode()
    try:
        with commit(output) as temp:
            temp.write(page)
    except OSError as error:
        raise OSError(error.errno, error.strerror, output) from None
