"""`torchward explain`"""

import gc
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from torchward.cli.options import json_option
from torchward.diagnosis.read.files import NO_LOG_IN_FOLDER, NotALogError, logs_in
from torchward.findings import printable, root_cause
from torchward.render.json import print_json
from torchward.render.terminal import progress

if TYPE_CHECKING:
    from torchward.diagnosis.reader import Diagnosis, Log

_STDIN = "-"


@click.command()
@click.argument("logs", nargs=-1, metavar="[LOG]...")
@click.option("--inspect", is_flag=True, help="Also look at this machine, and at the files that the log names.")
@json_option
def command(logs: tuple[str, ...], inspect: bool, as_json: bool) -> None:
    """Say why a job failed, from its log.

    Reads files, folders of per-rank logs, or standard input, all as one job. Exits 0 if it found the cause, else 1.
    """
    gc.set_threshold(50_000)  # At the default, collections during the imports take a tenth of a short log's time.
    from torchward.render.diagnosis import print_diagnosis

    read = list(_read(logs or (_STDIN,)))
    diagnosis = _diagnose(read, inspect).masked()
    if as_json:
        bug = diagnosis.exception
        print_json(findings=[finding.to_dict() for finding in diagnosis.findings], exception=bug and bug.to_dict())
    elif read:
        print_diagnosis(diagnosis)
    sys.exit(0 if root_cause(diagnosis.findings) else 1)


def _diagnose(logs: list["Log"], inspect_machine: bool) -> "Diagnosis":
    if inspect_machine:
        from torchward.doctor.inspection import inspect

        return inspect(logs)
    from torchward.diagnosis.reader import diagnose

    return diagnose(logs)


def _read(arguments: tuple[str, ...]) -> Iterator["Log"]:
    """Yield each log. Print a message for an argument that is empty, binary, or a folder without logs."""
    from torchward.diagnosis.reader import read_log

    with progress("reading") as update:
        groups = {name: list(logs_in(name)) if os.path.isdir(name) else [name] for name in arguments}
        paths = [path for group in groups.values() for path in group]
        done, total = 0, sum(map(os.path.getsize, paths)) if _STDIN not in paths else None

        def on_read(size: int) -> None:
            nonlocal done
            done += size
            update(done, total or None)

        for argument, group in groups.items():
            problem: object = f"{argument} {NO_LOG_IN_FOLDER}"
            for path in group:
                try:
                    if path == _STDIN and sys.stdin.isatty():
                        click.echo("Paste the log, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", err=True)
                    with click.open_file(path, "rb") as stream:
                        yield read_log(stream, _name(path), on_read)
                    problem = None
                except NotALogError as reason:
                    problem = reason if path == argument else problem
            if problem:
                click.echo(printable(f"torchward: {problem}"), err=True)


def _name(path: str) -> str:
    return "stdin" if path == _STDIN else path
