"""Regular expressions that are compiled on first use.

Compiling every pattern at import would take longer than diagnosing a short log, which needs only some of them.
"""

import re
from typing import cast


class _LazyPattern:
    def __init__(self, pattern: str, flags: int) -> None:
        self.pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> object:
        value = self.__dict__[name] = getattr(re.compile(self.pattern, self._flags), name)
        return value


def lazy_compile(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Return an object that behaves like `re.compile(pattern, flags)`."""
    return cast(re.Pattern[str], _LazyPattern(pattern, flags))
