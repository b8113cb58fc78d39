import os
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support.processes import Mounts
from tests.support.s3 import s3, s3_server  # noqa: F401

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_SETTINGS = ("TORCHWARD_", "SLURM_", "SUBMITIT_", "KUBERNETES_SERVICE_HOST")


@pytest.fixture(autouse=True, scope="session")
def _own_state_folder(tmp_path_factory):
    """Keep the records of test runs out of the user's state folder, and settings and schedulers out of the tests."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        for name in [name for name in os.environ if name.startswith(_SETTINGS)]:
            patch.delenv(name)
        yield


@pytest.fixture(autouse=True, scope="session")
def _ctrl_c_is_heeded():
    """A shell starts its background commands with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def mounts():
    namespace = Mounts()
    yield namespace
    namespace.close()
