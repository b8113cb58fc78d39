"""The sentences that `run --resume` and `drill` print."""

import os
from collections.abc import Iterable

from torchward.findings import printable
from torchward.findings.units import count, format_size
from torchward.record import events
from torchward.supervisor.process.signals import name_of

_MOST_LINES = 20


def place(step: int, position: str = "") -> str:
    return f"step {step:,}" + (f" ({position})" if position else "")


def saved(event: events.SnapshotSaved, folder: str) -> str:
    text = f"saved {place(event.step, event.position)} in {event.seconds:.{1 if event.seconds >= 0.1 else 2}f} s"
    if event.signal:
        return f"{text}; stopping on {name_of(event.signal)}"
    return f"{text} ({format_size(event.bytes)} in {folder}); later snapshots are taken silently"


def proof(event: events.Resumed) -> str:
    steps = count(event.replayed, "replayed step") + (" matches" if event.replayed == 1 else " match")
    return {
        "exact": f"{steps} the first run exactly",
        "close": f"{steps} the first run closely, but not bit for bit",
    }.get(event.verdict, "unverified: no replayed steps show that it matches the first run")


def resumed(event: events.Resumed) -> str:
    return block(f"resumed at {place(event.step, event.position)}; {proof(event)}", event.notes)


def unsaved(event: events.UnsavedState) -> str:
    heading = "warning: a resume will need --accept-changes, since the loop changes values that cannot be saved:"
    return block(heading, event.values)


def refused(event: events.ResumeRefused, accept_command: str) -> str:
    """Say what differs, where the weights are, and how to go on."""
    at = "" if event.step is None else f" at {place(event.step)}"
    lines = [block(f"refused to resume{at}: {event.reason}", event.differences), ""]
    if event.path is None:
        return lines[0]
    path = relative(event.path)
    lines.append(printable(f"  Nothing was changed. The weights are in {path}"))
    if path.endswith(".pt"):
        loads = [f"torch.load({path!r})" + "".join(f"[{key!r}]" for key in keys) for keys in event.weights]
        lines += [f"       {printable(load)}" for load in loads[:_MOST_LINES]]
    choices = [("To start over, give --resume another folder.", "")]
    if event.can_accept:
        choices[:0] = [
            ("If something changed by mistake, undo that and run the same command again.", ""),
            ("To continue from the snapshot all the same:", accept_command),
        ]
    for number, (text, command) in enumerate(choices, start=1):
        lines += [f"  {number}. {printable(text)}", *([f"       {printable(command)}"] if command else [])]
    return "\n".join(lines)


def block(heading: str, lines: Iterable[str]) -> str:
    """Format a message with indented lines under it."""
    lines = [part for line in lines for part in line.split("\n")]
    if len(lines) > _MOST_LINES + 1:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES:,} more"]
    return "\n  ".join(map(printable, [f"torchward: {heading}", *lines]))


def relative(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)
