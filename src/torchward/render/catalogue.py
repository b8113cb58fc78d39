"""The catalogue at a terminal, as JSON, and as docs/causes.md: `python -m torchward.render.catalogue` prints that."""

from collections.abc import Iterator
from dataclasses import asdict
from textwrap import fill
from typing import get_args

import click

from torchward import causes
from torchward.causes import Cause, Platform, Situation
from torchward.causes.signs import Fact
from torchward.findings import Fix
from torchward.host.platforms import current_platforms
from torchward.render.terminal import style

_TERMINAL_WIDTH, _PAGE_WIDTH = 100, 120
_SIGNS_SHOWN = 6
_PLATFORM_NAMES = {"lsf": "LSF", "macos": "macOS", "notebook": "A notebook"}


def _explanation(cause: Cause) -> str:
    return " ".join(cause.explanation.split())


def _signs(cause: Cause) -> list[str]:
    """The first few terms that are enough by themselves or, failing those, with what the frames show."""
    signs = sorted(cause.signs, key=lambda sign: bool(sign.given or sign.during))
    terms = [
        (term if isinstance(term, Fact) else f"`{term}`") + (f" {sign.during[0]}" if sign.during else "")
        for sign in signs
        if not sign.given
        for term in sign.terms
    ]
    return list(dict.fromkeys(terms))[:_SIGNS_SHOWN]


def _restart(cause: Cause) -> str:
    return "A restart can help." if cause.restart_helps else "A restart alone does not help."


def as_dict(cause: Cause) -> dict[str, object]:
    return {
        "id": cause.id,
        "summary": cause.summary,
        "explanation": _explanation(cause),
        "restart_helps": cause.restart_helps,
        "fixes": [asdict(fix) for fix in cause.fixes(Situation(current_platforms()))],
    }


def print_catalogue() -> None:
    width = max(map(len, causes.catalogue()))
    for folder, title in causes.GROUPS.items():
        click.echo(title)
        for cause in causes.group(folder):
            click.echo(f"  {style('command', cause.id.ljust(width))}  {cause.summary}")
        click.echo()
    click.echo("`torchward causes CAUSE` tells more of one.")


def print_cause(cause: Cause) -> None:
    click.echo(f"{style('command', cause.id)}  {cause.summary}\n")
    click.echo(fill(f"{_explanation(cause)} {_restart(cause)}", _TERMINAL_WIDTH))
    if signs := _signs(cause):
        click.echo("\nSome of its signs in a log:\n" + "\n".join(f"  {sign}" for sign in signs))
    click.echo("\nWhat to do:")
    for number, fix in enumerate(cause.fixes(Situation(current_platforms())), start=1):
        click.echo(f"  {number}. {fix.text}")
        for line in (fix.command or "").splitlines():
            click.echo(f"       {style('command', line)}")


def as_markdown() -> str:
    return "\n".join(_page()) + "\n"


def _page() -> Iterator[str]:
    yield "# Causes\n"
    yield "This page is generated from the catalogue: `python -m torchward.render.catalogue > docs/causes.md`."
    yield "`torchward causes CAUSE` prints one entry, with the fixes for the machine that it runs on. In a sign, `*` is"
    yield "any short stretch of text and `#` a number.\n"
    yield "| group | causes |\n| --- | --- |"
    for folder, title in causes.GROUPS.items():
        yield f"| {title} | {', '.join(f'[{cause.id}](#{cause.id})' for cause in causes.group(folder))} |"
    for folder, title in causes.GROUPS.items():
        yield f"\n## {title}"
        for cause in causes.group(folder):
            yield from _entry(cause)


def _entry(cause: Cause) -> Iterator[str]:
    yield f"\n### {cause.id}\n"
    yield fill(f"**{cause.summary}** {_explanation(cause)} {_restart(cause)}", _PAGE_WIDTH, break_on_hyphens=False)
    if signs := _signs(cause):
        yield f"\nSigns include: {'; '.join(signs)}."
    yield ""
    general = list(cause.fixes(Situation()))
    yield from (f"{number}. {_inline(fix)}" for number, fix in enumerate(general, start=1))
    places: dict[Fix, list[str]] = {}
    for platform in get_args(Platform):
        for fix in cause.fixes(Situation(frozenset([platform]))):
            if fix not in general:
                places.setdefault(fix, []).append(_PLATFORM_NAMES.get(platform, platform.title()))
    if places:
        yield ""
    yield from (f"- *{', '.join(names)}:* {_inline(fix)}" for fix, names in places.items())


def _inline(fix: Fix) -> str:
    if fix.command and "\n" in fix.command:
        return "\n".join([fix.text, "   ```", *(f"   {line}" for line in fix.command.split("\n")), "   ```"])
    return f"{fix.text} `{fix.command}`" if fix.command else fix.text


if __name__ == "__main__":
    print(as_markdown(), end="")
