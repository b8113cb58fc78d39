"""`torchward repair`."""

import os

import click

from torchward.cli.options import json_option
from torchward.formats.repair.copy import repair
from torchward.render.json import print_json
from torchward.render.results import print_repair
from torchward.render.terminal import progress
from torchward.storage import locations, remote


@click.command("repair")
@click.argument("file")
@click.option("-o", "--output", metavar="OUT", required=True, help="Where the copy goes.")
@click.option("--partial", is_flag=True, help="Write it even if tensors are lost. They are left out, and listed.")
@json_option
def command(file: str, output: str, partial: bool, as_json: bool) -> int:
    """Write a loadable copy of a damaged checkpoint file.

    FILE is never changed, and no number is ever made up.

    Exits 0 if nothing was lost, 3 if the copy lacks tensors, and 1 if none was written.
    """
    if locations.entry(file).is_folder:
        raise click.UsageError(f"{file} is a folder: give one of its files")
    if locations.is_url(output) or not output or os.path.isdir(output):
        raise click.UsageError("OUT must be the path of a local file")
    local = remote.local_path(file) if locations.is_url(file) else file
    if local is not None and os.path.exists(output) and os.path.exists(local) and os.path.samefile(local, output):
        raise click.UsageError(f"{output} is {file} itself, which repair never changes: give another OUT")
    with progress(file) as update:
        outcome = repair(file, output, partial=partial, progress=update)
    if as_json:
        written = None if outcome.refusal else output
        print_json(results=[{**outcome.result.to_dict(), "lost_tensors": outcome.lost_tensors, "output": written}])
    print_repair(outcome, output, err=as_json)
    return 1 if outcome.refusal else 3 if outcome.lost_tensors else 0
