import subprocess
import sys

import pytest

from torchward.host.limits import Limit, rlimit


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_another_processs_limit_is_read_while_it_lives_and_ours_after():
    script = "ulimit -Sn 50; ulimit -Hn 60; echo; exec cat"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert rlimit("NOFILE", process.pid) == Limit(50, 60)
    assert rlimit("NOFILE", process.pid) == rlimit("NOFILE")
