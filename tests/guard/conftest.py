import tempfile
from pathlib import Path

import pytest


@pytest.fixture(params=["torchward's writer", "torch's writer"])
def either_writer(request, monkeypatch):
    """The second is what a torch gets whose bytes torchward does not know."""
    if request.param == "torch's writer":
        monkeypatch.setattr("torchward.serialization.saving.can_pack", lambda: False)


@pytest.fixture
def spill():
    """With a short path: a link to it has to fit on a disk that has no free block."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder).resolve()
