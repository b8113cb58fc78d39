"""`torchward doctor`: check whether a job will survive on this machine."""

import os
from contextlib import suppress

import click

from torchward.cli.options import SIZE, json_option
from torchward.doctor.checkup import run_checks
from torchward.doctor.facts.environment import read_environment
from torchward.doctor.facts.job import Job
from torchward.doctor.facts.machine import gather_facts
from torchward.host.interpreter import UnusablePython, query_default_python, query_python
from torchward.host.platforms import current_platforms
from torchward.render.checkup import print_checkup, print_checkup_json

_MAX_COUNT = 1_000_000


@click.command("doctor")
@click.option("--checkpoint-dir", metavar="DIR", help="Where checkpoints will go; it need not exist yet. [default: .]")
@click.option("--checkpoint-size", type=SIZE, help="The size of one, such as 20GB. [default: that of those in DIR]")
@click.option("--keep", type=click.IntRange(1, _MAX_COUNT), metavar="N", help="How many checkpoints the job keeps.")
@click.option(
    "--workers", type=click.IntRange(0, _MAX_COUNT), metavar="N", help="DataLoader workers, over all ranks here."
)
@click.option(
    "--prefetch", type=click.IntRange(1, _MAX_COUNT), metavar="N", default=2, help="The prefetch_factor. [default: 2]"
)
@click.option("--batch-bytes", type=SIZE, help="The size of one batch's tensors, such as 150MB.")
@click.option("--python", metavar="EXE", help="The job's interpreter, 3.6 or later.")
@click.option("--quick", is_flag=True, help="Leave out the checks that import torch.")
@json_option
def command(
    checkpoint_dir: str | None,
    checkpoint_size: int | None,
    keep: int | None,
    workers: int | None,
    prefetch: int,
    batch_bytes: int | None,
    python: str | None,
    quick: bool,
    as_json: bool,
) -> int:
    """Check whether a job will survive on this machine.

    Run it where the job will run: in the same container, allocation and shell. Exits with 1 if it finds an error.
    """
    for flag, value in (("--checkpoint-dir", checkpoint_dir), ("--python", python)):
        if value == "":
            raise click.UsageError(f"{flag} is empty; is a variable not set?")
    if checkpoint_size == 0:
        raise click.UsageError("--checkpoint-size must be more than 0")
    checkpoint_dir = checkpoint_dir and os.path.expanduser(checkpoint_dir)  # Shells keep the ~ in --flag=~/x.
    try:
        interpreter = query_python(os.path.expanduser(python)) if python else query_default_python()
    except UnusablePython as error:
        raise click.UsageError(f"--python: {error}") from None
    job = Job(current_platforms(), checkpoint_dir, checkpoint_size, keep, workers, prefetch, batch_bytes)
    machine, environment = gather_facts(job, interpreter), None
    if not quick:
        with suppress(BlockingIOError):  # No process can be started, which the `processes` check reports.
            environment = read_environment(interpreter.environment)
    checkup = run_checks(job, machine, environment)
    (print_checkup_json if as_json else print_checkup)(checkup)
    return int(any(finding.severity == "error" for finding in checkup.findings))
