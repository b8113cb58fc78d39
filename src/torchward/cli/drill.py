"""The `torchward drill` command."""

import click

from torchward.cli.options import TIME
from torchward.cli.run import DISPLAY
from torchward.supervisor.options import RunOptions


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--steps",
    metavar="N",
    type=click.IntRange(min=1),
    default=5,
    help="Take the snapshot after so many steps.  [default: 5]",
)
@click.option("--timeout", type=TIME, default="10m", help="Give up on a start after so long.  [default: 10m]")
@click.argument("job", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(ctx: click.Context, job: tuple[str, ...], steps: int, timeout: float) -> None:
    """Find out whether a job will resume, and what a snapshot costs.

    Runs a few steps, stops the job, and resumes it as `run --resume` would. What its Python code writes is held back,
    so your files stay as they are. Exits 0 if it resumes, and 1 if it does not.

    \b
    Example:
      torchward drill -- python train.py
    """
    if not job:
        raise click.UsageError("no command to try. For example: torchward drill -- python train.py")
    from torchward.supervisor.resume.drill import drill

    ctx.exit(drill(RunOptions(job, arguments=("--", *job), drill_steps=steps), DISPLAY, timeout))
