"""`torchward explain`"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, TYPE_CHECKING, cast

import click

from torchward.cli.options import json_option
from torchward.diagnosis.read.files import NO_LOG_IN_FOLDER, NotALogError, logs_in
from torchward.findings import printable, root_cause
from torchward.render.json import print_json
from torchward.render.terminal import progress

if TYPE_CHECKING:
    from torchward.diagnosis.reader import Diagnosis, Log
    from torchward.render.report.job import Job

_STDIN = "-"
_END_BYTES = 48_000
_RECENT_RUNS = 200


@click.command()
@click.argument("logs", nargs=-1, metavar="[LOG]...")
@click.option("--inspect", is_flag=True, help="Also look at this machine, and at the files that the log names.")
@json_option
def command(logs: tuple[str, ...], inspect: bool, as_json: bool) -> None:
    """Say why a job failed, from its log.

    Reads files, folders of per-rank logs, or standard input, all as one job. Exits 0 if it found the cause, else 1.
    """
    from torchward.render.diagnosis import print_diagnosis

    ends: dict[str, bytes] = {}
    read = list(_read(logs or (_STDIN,), ends))
    diagnosis = _diagnose(read, ends, inspect).masked()
    job = None if root_cause(diagnosis.findings) or diagnosis.exception else _recorded_job(ends)
    if as_json:
        bug = diagnosis.exception
        findings = [finding.to_dict() for finding in diagnosis.findings]
        print_json(findings=findings, exception=bug and bug.to_dict(), **({"record": job.path} if job else {}))
    else:
        if read or diagnosis.findings:
            print_diagnosis(diagnosis)
        if job:
            from torchward.render.report.run import print_pointer

            print_pointer(job)
    sys.exit(0 if root_cause(diagnosis.findings) else 1)


def _diagnose(logs: list["Log"], ends: dict[str, bytes], inspect_machine: bool) -> "Diagnosis":
    if inspect_machine:
        from torchward.doctor.inspection import inspect

        return inspect(logs, ends)
    from torchward.diagnosis.reader import diagnose

    return diagnose(logs)


def _recorded_job(ends: dict[str, bytes]) -> "Job | None":
    from torchward.record import index

    record = os.path.expanduser(os.environ.get("TORCHWARD_RECORD", ""))
    with suppress(OSError):
        recent = index.all_journals(_RECENT_RUNS) + (index.journals_under(record) if record else [])
        if ends and (journals := index.journals_mentioning(ends, recent)):
            from torchward.record.reading.logs import journal_of_log

            if journal := journal_of_log(ends, journals):
                from torchward.record.reading.lookup import find_job
                from torchward.render.report.job import join

                return join(find_job(journal))
    return None


class _EndKeeper:
    """A stream that remembers its last bytes, since standard input cannot be read again."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.end = stream, b""

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.end = (self.end + data[-_END_BYTES:])[-_END_BYTES:]
        return data


def _read(arguments: tuple[str, ...], ends: dict[str, bytes]) -> Iterator["Log"]:
    """Yield each log, and put its last bytes in `ends`. Print a message for one that is empty or binary."""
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
                        keeper, own_path = _EndKeeper(stream), "/dev/stdin" if path == _STDIN else path
                        if os.path.isfile(own_path) and not os.path.getsize(own_path):
                            ends[own_path] = b""  # A killed job may have left all its output in a buffer.
                        yield read_log(cast(IO[bytes], keeper), _name(path), on_read)
                    ends[own_path] = keeper.end
                    problem = None
                except NotALogError as reason:
                    problem = reason if path == argument else problem
            if problem:
                click.echo(printable(f"torchward: {problem}"), err=True)


def _name(path: str) -> str:
    return "stdin" if path == _STDIN else path
