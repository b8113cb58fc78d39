"""All that is known of one cause."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from torchward.causes.signs import Sign
from torchward.causes.situation import Situation
from torchward.findings import Fix

ANY_FAILURE = "any failure"
"""In `follows`, every other cause, and an ordinary bug too."""


@dataclass(frozen=True)
class Cause:
    """`follows` names the causes of which this one is a mere consequence, where a log shows both.

    `details` says what the numbers and names in the error's message mean. `tell_apart` is the one step that settles
    it where the sign has other candidates.
    """

    id: str
    summary: str
    explanation: str
    signs: tuple[Sign, ...]
    fixes: Callable[[Situation], Iterable[Fix]]
    restart_helps: bool
    follows: tuple[str, ...] = ()
    details: Callable[[Situation], Iterable[str]] | None = None
    tell_apart: Callable[[Situation], Fix] | None = None
