"""What `--json` prints."""

import json

import click

SCHEMA = 1


def print_json(**keys: object) -> None:
    """Print one document. It is ASCII, so no character of a log or a file name can act on a terminal."""
    click.echo(json.dumps({"schema": SCHEMA, **keys}, indent=2))
