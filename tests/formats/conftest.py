import pytest

from torchward.formats.discovery import in_progress


@pytest.fixture(autouse=True)
def _no_settling(monkeypatch):
    """These tests damage a checkpoint and check it at once."""
    monkeypatch.setattr(in_progress, "SETTLE_SECONDS_BETWEEN_FILES", 0)
    monkeypatch.setattr(in_progress, "SETTLE_SECONDS_UNSEEN", 0)
