import random
import string
import tracemalloc

import pytest

from tests.diagnosis.reading import FULL, GPU, answer, diagnosis_of, traceback, training
from torchward.diagnosis.reader import LogReader

CUT_FILE = """Traceback (most recent call last):
  File "fit.py", line 7, in <module>
  File "/env/lib/python3.11/site-packages/torch/serialization.py", line 1886, in _legacy_load
  File "/env/lib/python3.11/site-packages/torch/_weights_only_unpickler.py", line 327, in load
EOFError
"""


def varied(lines):
    rng = random.Random(0)
    return "".join("".join(rng.choices(string.ascii_lowercase + " ", k=80)) + "\n" for _ in range(lines))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    "filler", [training(30_000), varied(8000), "\r 4%| | 4/99 [00:01<00:09]" * 30_000 + "\n"], ids=len
)
def test_an_error_deep_in_a_long_log_is_found_at_its_line(filler, newline):
    (finding,) = diagnosis_of((filler + traceback(FULL) + filler).replace("\n", newline)).findings
    assert (finding.cause, finding.evidence[0].line) == ("disk-full", filler.count("\n") + 5)


@pytest.mark.parametrize("offset", range(0, 300, 37))
def test_a_traceback_across_two_blocks_keeps_its_frames(offset):
    first_block = (1 << 18) - (1 << 13)
    before = ("waiting\n" * first_block)[: first_block - offset].rpartition("\n")[0] + "\n"
    assert answer(before + CUT_FILE + "waiting\n" * 40_000) == "checkpoint-truncated"


def test_an_error_survived_long_ago_is_not_the_cause():
    assert answer(training(20_000) + traceback(FULL, function="keep") + training(40_000)) == "none"


def test_the_last_error_is_found_after_more_tracebacks_than_can_be_read():
    flood = (traceback("ValueError: bad row", function="keep") + training(3)) * 30_000
    assert answer(flood + traceback(GPU)) == "gpu-oom"


def test_ranks_that_were_too_many_to_count_are_not_miscounted():
    (finding,) = diagnosis_of("".join(traceback(GPU, rank) for rank in range(5000))).findings
    assert any("then at least" in detail for detail in finding.details)


def test_an_endless_line_is_read_in_bounded_memory():
    reader, chunk = LogReader("job.log"), b"step 1 error 0.5 " * 60_000
    tracemalloc.start()
    for _ in range(40):
        reader.feed(chunk)
    reader.feed(FULL.encode())
    findings, peak = reader.finish().findings, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert findings[0].cause == "disk-full"
    assert peak < 15 << 20
