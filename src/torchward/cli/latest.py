"""`torchward latest`."""

import os
import sys

import click

from torchward import formats
from torchward.cli.options import json_option
from torchward.findings import printable
from torchward.render.json import print_json
from torchward.render.results import print_passed_over
from torchward.render.terminal import progress


@click.command("latest")
@click.argument("folder", metavar="DIR")
@click.option("--glob", metavar="PATTERN", help="Consider only names that match, such as 'model_*.pt'.")
@json_option
def command(folder: str, glob: str | None, as_json: bool) -> int:
    """Print the path of the newest checkpoint that verifies.

    Newest is the highest step in the name, then the latest modification time.

    Exits 0 if it prints one, 1 if there is none or no DIR yet, and 3 if there are only damaged ones.
    """
    with progress(folder) as update:
        found = formats.search(folder, glob, update, or_itself=True)
    print_passed_over(found.passed_over)
    if as_json:
        results = [found.good, *found.passed_over] if found.good else found.passed_over
        print_json(results=[result.to_dict() for result in results], latest=found.good and found.good.path)
    elif found.good:
        # A script needs the name's own bytes, and a terminal must not obey them.
        click.echo(printable(found.good.path) if sys.stdout and sys.stdout.isatty() else os.fsencode(found.good.path))
    if found.good:
        return 0
    what = "good checkpoint" if found.passed_over else "checkpoint" if glob is None else f"checkpoint matching {glob}"
    click.echo(printable(f"torchward: no {what} in {folder}"), err=True)
    return 3 if found.only_damaged else 1
