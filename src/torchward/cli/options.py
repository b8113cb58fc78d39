"""Options and value types that several commands share."""

import os
from collections.abc import Callable

import click

from torchward.findings.units import parse_size, parse_time


class _Quantity(click.ParamType):  # type: ignore[type-arg]  # Generic only in recent releases of click.
    def __init__(self, name: str, parse: Callable[[str], float]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return self._parse(str(value))
        except ValueError as error:
            self.fail(str(error), param, ctx)


SIZE = _Quantity("size", parse_size)
TIME = _Quantity("time", parse_time)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
record_option = click.option(
    "--record",
    metavar="DIR",
    envvar="TORCHWARD_RECORD",
    callback=lambda ctx, param, path: path and os.path.expanduser(path),
    help="Look only in this folder, as given to `run`. Also read from TORCHWARD_RECORD.",
)
