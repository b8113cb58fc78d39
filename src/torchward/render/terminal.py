"""Print findings and progress bars: in colour on a terminal, as plain text into a pipe."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

import click

from torchward.findings import Finding, as_text, printable

_PROGRESS_DELAY_SECONDS = 0.5
_COLOURS = {"error": "red", "warning": "yellow", "ok": "green", "command": "cyan"}


def style(role: str, text: str) -> str:
    """Colour `text` for its role: `error`, `warning`, `ok`, `command`, or `source`, which is dimmed."""
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return text
    if role not in _COLOURS:
        return click.style(text, dim=True)
    return click.style(text, fg=_COLOURS[role], bold=role != "command")


def print_findings(findings: Iterable[Finding]) -> None:
    """Print findings with a blank line between them."""
    if text := "\n\n".join(as_text(finding, style) for finding in findings):
        click.echo(text)


@contextmanager
def progress(label: str) -> Iterator[Callable[[int, int | None], None]]:
    """Yield `update(bytes_done, bytes_total)`. A bar appears on standard error after half a second."""
    shown_from = monotonic() + _PROGRESS_DELAY_SECONDS if sys.stderr.isatty() else float("inf")
    with ExitStack() as stack:
        bar: Callable[[int, int | None], None] | None = None

        def update(done: int, total: int | None) -> None:
            nonlocal bar
            if monotonic() >= shown_from:
                bar = bar or stack.enter_context(_bar(label))
                bar(done, total)

        yield update


@contextmanager
def _bar(label: str) -> Iterator[Callable[[int, int | None], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(printable(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
