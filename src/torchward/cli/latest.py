"""`torchward latest`."""

import os
import shlex
import sys
from glob import escape

import click

from torchward import formats
from torchward.cli.options import json_option
from torchward.findings import printable
from torchward.findings.text import shell_path
from torchward.formats.discovery.names import series_of
from torchward.render.json import print_json
from torchward.render.results import print_search
from torchward.render.terminal import progress


@click.command("latest")
@click.argument("folder", metavar="DIR")
@click.option("--glob", metavar="PATTERN", help="Consider only names that match, such as 'model_*.pt'.")
@json_option
def command(folder: str, glob: str | None, as_json: bool) -> int:
    """Print the path of the newest checkpoint that verifies.

    Newest is the highest step in the name, then the latest modification time. Files that hold a model's state are
    preferred to others, such as predictions.

    Exits 0 if it prints one, 1 if there is none or no DIR yet, 3 if there are only damaged ones, and 4 if it cannot
    tell: several series of names compete, or there are files that may be checkpoints.
    """
    with progress(folder) as update:
        found = formats.search(folder, glob, update, or_itself=True)
        if (found.passed_over or found.also_damaged) and _recover_interrupted_saves(folder):
            found = formats.search(folder, glob, update, or_itself=True)
    print_search(found)
    if as_json:
        results = [*filter(None, [found.good]), *found.passed_over, *found.also_damaged]
        print_json(
            results=[result.to_dict() for result in results],
            latest=found.good and found.good.path,
            competing=found.competing,
            possible=found.possible,
        )
    elif found.good:
        # A script needs the name's own bytes, but a terminal must not obey control characters in them.
        click.echo(printable(found.good.path) if sys.stdout and sys.stdout.isatty() else os.fsencode(found.good.path))
    if found.good:
        return 0
    if found.passed_over and not found.competing:
        lines = [f"no good checkpoint in {folder}"]
    else:
        lines = [] if found.doubt else [f"no checkpoint{f' matching {glob}' if glob else ''} in {folder}"]
    if found.doubt:
        lines.append(found.doubt)
    if example := _example_glob(found, folder):
        lines.append(
            f"choose with --glob, such as: torchward latest {shell_path(folder)} --glob {shlex.quote(example)}"
        )
    for line in lines:
        click.echo(f"torchward: {printable(line)}", err=True)
    return 3 if found.only_damaged else 4 if found.doubt or found.passed_over else 1


def _recover_interrupted_saves(folder: str) -> bool:
    """A batch script calls `latest` before `run`, which would otherwise be the one to put back a safety copy."""
    from torchward.guard.recovery import recover

    sentences = recover([folder], within=folder) if os.path.isdir(folder) else []
    for sentence in sentences:
        click.echo(f"torchward: {printable(sentence)}", err=True)
    return bool(sentences)


def _example_glob(found: formats.Search, folder: str) -> str | None:
    if found.competing or not found.possible:
        return next(iter(found.competing), None)
    parent, slash, name = escape(found.possible[0].removeprefix(folder).lstrip("/" + os.sep)).rpartition("/")
    return parent + slash + series_of(name, "*")
