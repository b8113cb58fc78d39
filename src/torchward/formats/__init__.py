"""Checkpoints without torch: identify, verify, order, salvage. No code from a pickle is ever run."""

from torchward.formats.checking import check, verify
from torchward.formats.files import verify_file
from torchward.formats.result import CheckResult
from torchward.formats.searching import Search, latest, newest_first, search

__all__ = ["CheckResult", "Search", "check", "latest", "newest_first", "search", "verify", "verify_file"]
