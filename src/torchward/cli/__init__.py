"""The `torchward` command. Each subcommand is `command` in the module of that name, imported on use."""

import gc
import io
import sys
from importlib import import_module

import click

from torchward.findings import printable

_COMMANDS = ("explain", "causes", "doctor", "run", "drill", "runs", "report", "check", "latest", "repair")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = import_module(f"torchward.cli.{cmd_name}").command
        return command


@click.group(cls=_Commands, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="torchward")
@click.pass_context
def torchward(ctx: click.Context) -> None:
    """Explain, prevent, survive and recover from the machine failures that kill PyTorch jobs."""
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help(), err=True)
        ctx.exit(2)


def main() -> None:
    """Run the command line. Bad usage and unreadable paths end in one line, never a traceback."""
    gc.set_threshold(50_000)  # Imports make many objects and no garbage. The default has them collected 25 times.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(torchward.main(prog_name="torchward", standalone_mode=False))
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        message, code = error.format_message(), error.exit_code
    except OSError as error:
        message, code = f"{error.filename}: {error.strerror}" if error.filename else str(error), 2
    finally:
        gc.freeze()  # Skips the garbage collection at exit, which takes a tenth of a short command's time.
    click.echo(f"torchward: {printable(message)}", err=True)
    sys.exit(code)
