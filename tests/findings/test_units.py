import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchward.findings.units import format_size, format_time, parse_size, parse_time


@pytest.mark.parametrize(
    ("text", "size"), [("20GB", 20 * 10**9), ("512MiB", 512 << 20), ("1.5 gb", 1_500_000_000), ("4096", 4096)]
)
def test_sizes_are_read_as_written(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(("text", "seconds"), [("90s", 90), ("30m", 1800), ("2h", 7200), ("0.5", 0.5)])
def test_times_are_read_as_written(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize("text", ["", "-1s", "1,5h", "nan", "1e9", "5 parsecs", "9" * 400])
def test_other_text_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="such as 90s"):
        parse_time(text)


@given(st.text() | st.from_regex(r"[0-9.]+ ?[a-zA-Z]{0,3}", fullmatch=True))
def test_any_text_is_a_size_or_a_value_error(text):
    try:
        assert parse_size(text) >= 0
    except ValueError as error:
        assert "is not a size" in str(error)


@given(st.integers(1000, 10**17))
def test_printed_size_reads_back_within_its_rounding(size):
    assert parse_size(format_size(size)) == pytest.approx(size, rel=0.05)


def test_times_are_printed_in_a_fitting_unit():
    assert [format_time(s) for s in (0.4, 1, 90, 1800, 7200)] == [
        "0.4 seconds",
        "1 second",
        "90 seconds",
        "30 minutes",
        "2 hours",
    ]
