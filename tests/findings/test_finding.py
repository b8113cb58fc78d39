import errno
import json
import pickle
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

import torchward
from torchward.findings import Evidence, Finding, Fix, as_text, root_cause

FULL = Finding(
    "disk-full",
    "certain",
    "error",
    "/data is full.",
    (Evidence("job.log", "OSError: [Errno 28]", line=3, rank=1),),
    (Fix("See what is using the space.", "df -h /data"),),
    ("needs 1.4 GB",),
)


def test_text_says_what_happened_then_the_proof_then_the_fix():
    assert as_text(FULL).splitlines() == [
        "disk-full (certain)  /data is full.",
        "  needs 1.4 GB",
        "  job.log:3 (rank 1)  OSError: [Errno 28]",
        "",
        "  1. See what is using the space.",
        "       df -h /data",
    ]


@given(st.text(st.characters(max_codepoint=0xE000)))
def test_no_control_character_reaches_the_text(text):
    finding = Finding("hang", "likely", "error", text, (Evidence(text, text),), (Fix(text, text),), (text,))
    assert not {"Cc", "Cs"} & {unicodedata.category(c) for c in as_text(finding).replace("\n", "")}


def test_finding_survives_json():
    assert Finding.from_dict(json.loads(json.dumps(FULL.to_dict()))) == FULL


def test_guesses_and_warnings_are_not_the_answer():
    guess, warning = Finding("hang", "possible", "error", ""), Finding("hang", "certain", "warning", "")
    assert root_cause([guess, warning]) is None
    assert root_cause([guess, warning, FULL]) is FULL


def test_errors_cross_a_process_boundary_with_their_findings():
    failure = torchward.SaveError(errno.ENOSPC, "No space left on device", "model.pt")
    failure.findings = (FULL,)
    copy = pickle.loads(pickle.dumps(failure))
    assert (copy.errno, copy.filename, copy.findings) == (errno.ENOSPC, "model.pt", (FULL,))
    assert pickle.loads(pickle.dumps(torchward.DamagedCheckpoint("cut", [FULL]))).findings == [FULL]
