import math
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchward.host.scheduled_job import scheduled_job
from torchward.supervisor.schedulers.slurm_commands import parse_status, warning_seconds

JOB = scheduled_job({"SLURM_JOB_ID": "7"})


def parse(line, rest="1|1|1"):
    return parse_status(f"{line}|{rest}|/home/me/job.sh|/home/me|\n", JOB)


@pytest.mark.parametrize(
    ("line", "is_running", "reason"),
    [  # As Slurm 22.05 gives them, with shorter times.
        ("RUNNING|None|100|700|N/A|0", True, None),
        ("RUNNING|None|100|253|103|0", True, "preempted"),
        ("COMPLETING|None|100|103|N/A|0", False, "cancelled"),
        ("COMPLETING|None|100|138|103|0", False, "cancelled"),
        ("COMPLETING|None|100|103|103|0", False, "preempted"),
        ("COMPLETING|None|N/A|N/A|103|1", False, "preempted"),
        ("COMPLETING|None|108|708|N/A|1", False, "requeued"),
        ("COMPLETING|TimeLimit|100|127|N/A|0", False, "time limit"),
        ("COMPLETING|NonZeroExitCode|100|127|N/A|0", False, None),
    ],
)
def test_the_reason_is_read_from_a_job_that_is_only_completing(line, is_running, reason):
    found = parse(line).allocation
    assert (found.is_running, found.reason) == (is_running, reason)


def test_a_job_without_a_time_limit_has_no_deadline():
    assert parse("RUNNING|None|100|NONE|N/A|0").allocation.ends_at == math.inf


@pytest.mark.parametrize(("rest", "words"), [("1|0|1", "sbatch"), ("1|1|0", "#SBATCH --requeue")])
def test_a_requeue_that_slurm_would_refuse_is_known_beforehand(rest, words):
    assert words in parse("RUNNING|None|100|700|N/A|0", rest).allocation.no_requeue


@given(st.lists(st.text(max_size=8) | st.sampled_from(["RUNNING", "COMPLETING", "1", "9" * 400]), max_size=13))
def test_any_answer_is_read_or_refused(fields):
    with suppress(ValueError):
        assert float(parse_status("|".join(fields), JOB).allocation.ends_at) > 0


@pytest.mark.parametrize(
    ("script", "seconds"),
    [
        ("#!/bin/sh\n#SBATCH --signal=USR2@90\n", 90),
        ("#SBATCH --requeue --signal B:SIGUSR1@120 --time=4\n", 120),
        ("#SBATCH --signal=USR1\n", 60),
        ("##SBATCH --signal=USR1@5\n#SBATCH --time=4 # --signal=USR1@5\nscancel --signal=TERM 7\n", None),
    ],
)
def test_the_warning_is_read_from_the_batch_script(script, seconds):
    assert warning_seconds(script) == seconds
