"""The output of `--json`."""

import json

import click

SCHEMA = 1


def print_json(**keys: object) -> None:
    """Print one document. It is ASCII, so a log or a file name cannot send control codes to a terminal."""
    click.echo(json.dumps({"schema": SCHEMA, **keys}, indent=2))
