"""`torchward check`."""

import click

from torchward import formats
from torchward.cli.options import json_option
from torchward.findings import printable
from torchward.render.json import print_json
from torchward.render.results import print_result, print_table
from torchward.render.terminal import progress


@click.command("check")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@json_option
def command(paths: tuple[str, ...], as_json: bool) -> int:
    """Verify checkpoints, and say how to load them.

    A PATH is a file, a checkpoint folder, a folder of those, or an fsspec URL. No code from a pickle is run.

    Exits 0 if at least one checkpoint is ok and none is damaged or foreign, else 1.
    """
    results = []
    for path in paths:
        with progress(path) as update:
            found = formats.check(path, update)
        if not found:
            click.echo(f"torchward: no checkpoint in {printable(path)}", err=True)
        results += found
    if as_json:
        print_json(results=[result.to_dict() for result in results])
    elif len(results) == 1:
        print_result(results[0])
    elif results:
        print_table(results)
    return 0 if any(r.verdict == "ok" for r in results) and not any(r.is_bad for r in results) else 1
