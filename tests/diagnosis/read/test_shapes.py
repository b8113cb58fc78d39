import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.causes.examples import EXAMPLES
from tests.diagnosis.reading import answer, diagnosis_of
from tests.diagnosis.shapes import SHAPES
from torchward.diagnosis.reader import LogReader
from torchward.findings import as_text

FIRST_OF_EACH = {cause: logs[0] for cause, logs in EXAMPLES.items()}
LINES = sorted({line for logs in EXAMPLES.values() for log in logs for line in log.split("\n")})


@pytest.mark.parametrize("shape", SHAPES)
def test_a_log_gives_the_same_answer_in_any_shape(shape):
    assert {cause: answer(SHAPES[shape](log)) for cause, log in FIRST_OF_EACH.items()} == {c: c for c in FIRST_OF_EACH}


@settings(max_examples=30)
@given(st.lists(st.integers(0, 2000), max_size=8), st.sampled_from(["crlf", "utf-16", "coloured"]))
def test_where_the_input_is_cut_into_chunks_changes_nothing(cuts, shape):
    data = SHAPES[shape](EXAMPLES["disk-full"][-1])
    reader = LogReader("job.log")
    for start, stop in zip([0, *sorted(cuts)], [*sorted(cuts), len(data)], strict=True):
        reader.feed(data[start:stop])
    assert reader.finish() == diagnosis_of(data)


@settings(max_examples=300)
@given(
    st.lists(st.tuples(st.sampled_from(LINES), st.integers(0, 200), st.text(max_size=5), st.sampled_from("\n\n\r ")))
)
def test_any_jumble_of_log_lines_is_read_and_printed_safely(parts):
    log = "".join(line[:cut] + noise + line[cut:] + end for line, cut, noise, end in parts)
    for finding in diagnosis_of(log).findings:
        assert not any(char < " " for char in as_text(finding).replace("\n", ""))
        assert all(1 <= evidence.line <= log.count("\n") + 1 for evidence in finding.evidence)


@given(st.integers(), st.integers(0, 400))  # `st.binary` also draws from the source's constants, such as b"Killed".
def test_random_bytes_show_no_cause(seed, size):
    assert answer(random.Random(seed).randbytes(size)) == "none"
