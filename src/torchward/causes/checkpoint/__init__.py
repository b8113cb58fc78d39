"""Causes in a checkpoint, or in how it is saved or loaded."""

import re
from collections.abc import Iterator

from torchward.causes import Fix, Situation
from torchward.causes.signs import HALF_BUILT_OBJECT

WITHOUT_THE_CHECKPOINT = rf"{HALF_BUILT_OBJECT}|model|state|checkpoint|ckpt|weight|epoch|config"
"""For `Cause.later_errors`: the errors of a program that continues after its checkpoint failed to load."""

SAID_TO_BE_DAMAGED = (
    *(f"{verb} corrupt" for verb in ("is", "are", "be", "seems", "looks", "or", "possibly", "probably", "likely")),
    *(f"{how} {what}" for how in ("corrupt", "corrupted", "truncated") for what in ("file", "image", "checkpoint")),
    *(f"file {verb} {how}" for verb in ("is", "may be", "") for how in ("truncated", "malformed", "corrupted")),
)
"""Phrases for a damaged file. A bare word such as `corrupt` could also be in an argument's name or a prompt."""


def first_byte(*values: int) -> tuple[str, ...]:
    """Return the errors of pickle and of the weights-only unpickler for a file that starts with these bytes."""
    keys = [chr(value) if 32 < value < 127 else f"x{value:02x}" for value in values]
    return (
        *(f"invalid load key, {key}{'.' if key in 'xX' else ''}" for key in keys if key not in "*#\\'\"`"),
        *(f"Unsupported operand {value}" for value in values),
    )


def check_file(situation: Situation) -> Fix:
    return Fix("Find out what the file really is, with `torchward check`.", situation.shell("torchward check {file}"))


def resume_from_older(situation: Situation) -> Iterator[Fix]:
    if situation.under_run and (folder := situation.path_of("checkpoints")):
        why = "To have damaged checkpoints set aside before the script looks for its newest"
        yield from situation.add_option(why, "--checkpoint-dir", folder)
    yield Fix(
        "If a job wrote it, resume from an earlier checkpoint: `torchward latest` finds it.",
        situation.shell("torchward latest {checkpoints}"),
    )


def replace_or_salvage(situation: Situation) -> Iterator[Fix]:
    fetch = Fix("If it was downloaded or copied, delete it and fetch it again. Compare its size with the source's.")
    # Most damaged files are downloads, unless the path or the traceback shows a job that resumes.
    is_own = re.search(r"(?i)last|best|epoch|step|iter|resum|checkpoint[-_]\d", f"{situation.path} {situation.trace}")
    yield from (*resume_from_older(situation), fetch) if is_own else (fetch, *resume_from_older(situation))
    yield Fix(
        "If it is the only copy, recover the tensors that are left with `torchward repair`.",
        situation.shell("torchward repair {file} -o rescued.pt --partial"),
    )
