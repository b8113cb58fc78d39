from hypothesis import given
from hypothesis import strategies as st

from torchward.record.tail import GAP, TAIL_LINES, OutputTail


def test_a_progress_bar_and_its_colours_leave_what_the_terminal_showed():
    tail = OutputTail()
    tail.add(b"".join(b"\r\x1b[32m%d%%\x1b[0m" % step for step in range(50_000)) + b"\r\ndone\r\n")
    assert tail.take() == ["49999%", "done"]


def test_a_flood_leaves_its_last_lines():
    tail = OutputTail()
    for number in range(100_000):
        tail.add(b"line %d\n" % number)
    assert tail.take() == [f"line {number}" for number in range(100_000 - TAIL_LINES, 100_000)]


def test_a_word_whose_start_was_dropped_is_dropped_too():
    tail = OutputTail()
    tail.add(b"token=" + b"x" * 1_000_000 + b" the end")
    assert tail.take(final=True) == [f"{GAP} the end"]


@given(st.binary(max_size=300), st.integers(1, 9))
def test_the_lines_do_not_depend_on_how_the_bytes_arrive(data, size):
    whole, pieces, lines = OutputTail(), OutputTail(), []
    whole.add(data + b".")
    for start in range(0, len(data), size):
        pieces.add(data[start : start + size])
        lines += pieces.take()
    pieces.add(b".")
    assert lines + pieces.take(final=True) == whole.take(final=True)
