"""Evidence quotes the error, and neither the text that a person wrote around it nor a secret."""

import pytest

from tests.diagnosis.reading import diagnosis_of, traceback, training

FULL = "OSError: [Errno 28] No space left on device"
BEFORE = ["", "Hi all, my job says No space left on device when I save:\n", "I also saw Too many open files once.\n\n"]
AFTER = [
    "\nThis happens after three epochs.",
    "\n\nthe disk has 2 TB free though",
    "\nany idea what is wrong",
    "\n\n### Environment\ntorch 2.1",
    "\n```\nExpected behavior: it saves",
    "\nHas anyone seen No space left on device with a half-empty disk? Thanks",
    "\nWorks on the login node",
]


def quoted(log):
    diagnosis = diagnosis_of(log)
    found = [diagnosis.exception.evidence] if diagnosis.exception else []
    return [evidence.text for evidence in (*found, *(e for finding in diagnosis.findings for e in finding.evidence))]


@pytest.mark.parametrize("error", [FULL, "KeyError: 'lr'", "AssertionError"])
@pytest.mark.parametrize("after", AFTER)
def test_text_after_a_pasted_error_is_not_quoted(error, after):
    if error == FULL or "No space" not in after:
        assert quoted(traceback(error).rstrip() + after) == [error]


@pytest.mark.parametrize("before", BEFORE)
def test_text_before_a_pasted_error_is_neither_quoted_nor_a_warning(before):
    assert quoted(before + training(2) + traceback(FULL)) == [FULL]


@pytest.mark.parametrize("after", [" Any ideas?", " How do I fix this?", " and I have no idea why", " thanks!"])
def test_text_on_the_same_line_is_not_quoted(after):
    (text,) = quoted(f"So then it says {FULL}{after}")
    assert text.removesuffix(" and") == FULL


@pytest.mark.parametrize(
    "message",
    [
        "RuntimeError: Error(s) in loading state_dict for Net:\n    size mismatch for fc.weight",
        "ValueError: expected one of:\nlinear, cosine",
        "ImportError: Failed to load the extension.\nlibcudart.so.11: cannot open shared object file",
        "ValueError: I need at least two classes",
        "OSError: [Errno 13] Permission denied: '/content/drive/My Drive/a.pt'",
    ],
)
def test_the_rest_of_an_exceptions_own_message_is_quoted(message):
    assert quoted(traceback(message)) == [" ".join(message.split())]


def test_the_line_that_shows_the_cause_is_quoted_even_after_a_gap():
    log = traceback("RuntimeError: The save failed.\nSee the manual.\n\nDisk quota exceeded on /home")
    assert quoted(log) == ["RuntimeError: The save failed. ... Disk quota exceeded on /home"]


@pytest.mark.parametrize("padding", range(0, 260, 20))
def test_shortening_a_long_message_never_exposes_a_secret(padding):
    words = "x " * (padding // 2)
    (text,) = quoted(traceback(f"RuntimeError: {words}--api-key sw0rdf1sh99 {words}No space left on device {words}"))
    assert "sw0rd" not in text and "No space left on device" in text
