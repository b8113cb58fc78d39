"""Real jobs that catch the error from a cut checkpoint. tests/diagnosis/rank covers the other endings."""

import pytest

CHECKPOINTS = """
    import torch
    torch.save({"weight": torch.ones(50_000)}, "old.pt")
    with open("new.pt", "wb") as new, open("old.pt", "rb") as old:
        new.write(old.read(100_000))
    model = torch.nn.Linear(2, 2)
"""
AFTER_THE_HANDLER = """
    try:
        state = torch.load("new.pt")
    except RuntimeError:
        state = torch.load("old.pt")
    model.load_state_dict(state)
"""
INSIDE_THE_HANDLER = """
    try:
        model.load_state_dict(torch.load("new.pt"))
    except RuntimeError:
        model.load_state_dict(torch.load("old.pt"))
"""


@pytest.mark.parametrize("resume", [AFTER_THE_HANDLER, INSIDE_THE_HANDLER], ids=["after", "inside"])
def test_a_job_that_falls_back_to_an_older_checkpoint_is_judged_by_the_error_that_ended_it(jobs, resume):
    result = jobs.run(CHECKPOINTS + resume)
    findings = [(finding["cause"], finding["severity"]) for finding in jobs.report["findings"]]
    assert findings == [("state-dict-mismatch", "error"), ("checkpoint-truncated", "warning")]
    assert result.stderr.rpartition("torchward: ")[2].startswith("state-dict-mismatch (certain)")


def test_a_job_that_dies_of_a_cut_file_gets_the_guards_finding(jobs):
    jobs.run(CHECKPOINTS + "    torch.load('new.pt')")
    (finding,) = jobs.report["findings"]
    assert jobs.answer == ("checkpoint-truncated", "certain", "error") and "new.pt" in finding["summary"]
