"""The rendering functions that `run` needs. The command passes them in, since `supervisor` cannot import `render`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchward.findings.text import Style

if TYPE_CHECKING:
    from torchward.diagnosis.reader import Diagnosis


@dataclass(frozen=True)
class Display:
    style: Style
    progress: Callable[[str], AbstractContextManager[Callable[[int, int | None], None]]]
    describe_bug: Callable[["Diagnosis"], str]
