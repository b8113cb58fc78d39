import pytest

from tests.platforms.namespaces import Namespaces


@pytest.fixture
def namespaces():
    with Namespaces() as own:
        yield own
