"""`torchward causes`"""

from difflib import get_close_matches

import click

from torchward import causes
from torchward.cli.options import json_option
from torchward.render.catalogue import as_dict, print_catalogue, print_cause
from torchward.render.json import print_json


@click.command()
@click.argument("cause", required=False)
@json_option
def command(cause: str | None, as_json: bool) -> None:
    """List the failures that torchward knows, or describe one of them."""
    catalogue = causes.catalogue()
    if cause is not None and cause not in catalogue:
        close = get_close_matches(cause, catalogue, n=1)
        hint = f"did you mean {close[0]}?" if close else "`torchward causes` lists them."
        raise click.UsageError(f"there is no cause named {cause!r}; {hint}")
    if as_json:
        print_json(causes=[as_dict(known) for known in catalogue.values() if cause in (None, known.id)])
    elif cause is None:
        print_catalogue()
    else:
        print_cause(catalogue[cause])
