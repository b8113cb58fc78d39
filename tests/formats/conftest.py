import pytest

from torchward.formats import settling


@pytest.fixture(autouse=True)
def _no_settling(monkeypatch):
    """These tests damage a checkpoint and check it at once."""
    monkeypatch.setattr(settling, "SETTLE_SECONDS_BETWEEN_FILES", 0)
    monkeypatch.setattr(settling, "SETTLE_SECONDS_UNSEEN", 0)
