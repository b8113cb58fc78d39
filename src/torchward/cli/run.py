"""The `torchward run` command."""

import os
from typing import TYPE_CHECKING, Any

import click

from torchward.cli.options import TIME
from torchward.guard.settings import PROTECTIONS
from torchward.render.terminal import progress, style
from torchward.supervisor.display import Display
from torchward.supervisor.options import OWN_FAILURE, RunOptions

if TYPE_CHECKING:
    from torchward.diagnosis.reader import Diagnosis

_ARGUMENTS = "torchward.arguments"


class _RunError(click.ClickException):
    exit_code = OWN_FAILURE


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Exit with 125 on bad usage, since click's usual 2 could be the job's own exit code."""
        ctx.meta[_ARGUMENTS] = tuple(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError as error:
            raise _RunError(error.format_message()) from None


class _ProtectionChoice(click.Choice):  # type: ignore[type-arg]  # Generic only in recent releases of click.
    def split_envvar_value(self, rv: str) -> list[str]:
        return rv.replace(",", " ").split()


def _folder(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    if not path:
        return None
    path = os.path.expanduser(path)  # The shell does not expand `~` in `--record=~/runs`.
    if os.path.exists(path) and not os.path.isdir(path):
        raise click.BadParameter(f"{path} is not a folder")
    return path


def _resume_folder(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    """An empty name, as from a variable that is not set, must not silently turn snapshots off."""
    if path is not None and (not path or path.startswith("-")):
        raise click.BadParameter("it needs a folder, as in: torchward run --resume state -- python train.py")
    return _folder(ctx, param, path)


def _local_folder(ctx: click.Context, param: click.Parameter, path: str | None) -> str | None:
    if path and "://" in path:
        raise click.BadParameter(f"{path} is a URL, and this has to be a folder on a disk")
    return _folder(ctx, param, path)


def _notify_target(ctx: click.Context, param: click.Parameter, target: str | None) -> str | None:
    from torchward.supervisor.notify import problem_with

    if target and (problem := problem_with(target)):
        raise click.BadParameter(problem)
    return target


def _not_negative(ctx: click.Context, param: click.Parameter, number: int) -> int:
    if number < 0:
        raise click.BadParameter(f"{number} is less than 0")
    return number


def _describe_bug(diagnosis: "Diagnosis") -> str:
    from torchward.render.diagnosis import describe_bug

    return describe_bug(diagnosis)


DISPLAY = Display(style, progress, _describe_bug)


@click.command(cls=_RunCommand, context_settings={"allow_interspersed_args": False, "auto_envvar_prefix": "TORCHWARD"})
@click.option(
    "--resume", metavar="DIR", callback=_resume_folder, help="Keep the job's state there, and continue from it."
)
@click.option("--save-every", type=TIME, help="How often --resume saves.  [default: 1m to 30m, so that it costs 1%]")
@click.option("--accept-changes", is_flag=True, help="Resume although the command, the code or the replay differ.")
@click.option("--requeue", is_flag=True, help="Under Slurm, requeue the job once saved for a time limit or preemption.")
@click.option("--stop-before", type=TIME, help="Save and stop so long before Slurm's time limit.  [default: measured]")
@click.option(
    "--checkpoint-dir", metavar="DIR", callback=_folder, help="Before each start, set aside damaged checkpoints there."
)
@click.option(
    "--restarts",
    metavar="N",
    type=int,
    callback=_not_negative,
    default=0,
    help="Start the job again where that can help.",
)
@click.option(
    "--spill-dir", metavar="DIR", callback=_local_folder, help="On a full disk, save there and leave a symlink."
)
@click.option("--wait-for-space", type=TIME, default="0", help="On a full disk, hold the job for so long, and retry.")
@click.option("--hang-timeout", type=TIME, help="After so long without progress, take stacks and end the attempt.")
@click.option("--grace", type=TIME, help="Kill a job that is still running so long after SIGTERM.  [default: never]")
@click.option(
    "--notify",
    metavar="COMMAND|URL",
    callback=_notify_target,
    help="On trouble, run this with the findings as JSON on standard input, or send them to this Apprise URL.",
)
@click.option("--notify-on", type=click.Choice(["trouble", "end"]), default="trouble", help="end: also on success.")
@click.option(
    "--record", metavar="DIR", callback=_local_folder, help="Where the record goes.  [default: the state folder]"
)
@click.option(
    "--without", type=_ProtectionChoice(PROTECTIONS), multiple=True, help="Turn off a protection. Repeatable."
)
@click.argument("job", metavar="-- COMMAND...", nargs=-1, type=click.UNPROCESSED)
@click.pass_context
def command(ctx: click.Context, /, job: tuple[str, ...], without: tuple[str, ...], **options: Any) -> None:
    """Run an unmodified job under protection, and say why it died.

    Each option is also read from TORCHWARD_<OPTION>. Times are written 90s, 30m or 2h. The exit code is the job's;
    128+N for signal N; 125 for run's own failure; 126 and 127 as in a shell.

    \b
    Examples:
      torchward run --resume state -- python train.py
      torchward run --resume state --requeue -- python train.py
      torchward run --checkpoint-dir ckpt --restarts 3 -- python train.py
    """
    if not job:
        raise _RunError("no command to run. For example: torchward run -- python train.py")
    if not options["notify"] and ctx.get_parameter_source("notify_on") is click.core.ParameterSource.COMMANDLINE:
        raise _RunError("--notify-on needs --notify")
    if not options["resume"]:
        for name in ("save_every", "accept_changes"):
            if ctx.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
                raise _RunError(f"--{name.replace('_', '-')} needs --resume DIR")
    elif "saves" in without:
        raise _RunError("--resume cannot go with --without saves: it has to hold back the job's saves as it catches up")
    from torchward.supervisor.run import supervise

    try:
        code = supervise(RunOptions(job, ctx.meta[_ARGUMENTS], without=frozenset(without), **options), DISPLAY)
    except Exception as error:
        raise _RunError(f"run failed: {type(error).__name__}: {error}") from None
    ctx.exit(code)
